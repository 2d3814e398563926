"""The variables that keep solvers out of MIOpen's searches and guesses, when set to 0."""

_DIRECT, _IMPLICIT, _WINOGRAD = "CONV_DIRECT", "CONV_IMPLICIT_GEMM", "AMD_WINOGRAD"
_MULTIPASS = "3-2", "3-3", "3-4", "3-5", "3-6", "5-3", "5-4"

# Less "MIOPEN_DEBUG_". A test checks each against MIOpen, so solvers that it lacks are left out.
_SWITCHES = {
    f"{_DIRECT}_NAIVE_CONV_FWD": "ConvDirectNaiveConvFwd",
    f"{_DIRECT}_NAIVE_CONV_BWD": "ConvDirectNaiveConvBwd",
    f"{_DIRECT}_NAIVE_CONV_WRW": "ConvDirectNaiveConvWrw",
    f"{_DIRECT}_ASM_1X1U": "ConvAsm1x1U",
    f"{_DIRECT}_ASM_1X1UV2": "ConvAsm1x1UV2",
    f"{_DIRECT}_ASM_3X3U": "ConvAsm3x3U",
    f"{_DIRECT}_ASM_WRW1X1": "ConvAsmBwdWrW1x1",
    f"{_DIRECT}_ASM_WRW3X3": "ConvAsmBwdWrW3x3",
    f"{_DIRECT}_OCL_FWD": "ConvOclDirectFwd",
    f"{_DIRECT}_OCL_FWD1X1": "ConvOclDirectFwd1x1",
    f"{_DIRECT}_OCL_FWD11X11": "ConvOclDirectFwd11x11",
    f"{_DIRECT}_OCL_FWDGEN": "ConvOclDirectFwdGen",
    f"{_DIRECT}_OCL_WRW1X1": "ConvOclBwdWrW1x1",
    f"{_DIRECT}_OCL_WRW53": "ConvOclBwdWrW53",
    f"{_IMPLICIT}_ASM_FWD_GTC_XDLOPS": "ConvAsmImplicitGemmGTCDynamicFwdXdlops",
    f"{_IMPLICIT}_ASM_BWD_GTC_XDLOPS": "ConvAsmImplicitGemmGTCDynamicBwdXdlops",
    f"{_IMPLICIT}_ASM_WRW_GTC_XDLOPS": "ConvAsmImplicitGemmGTCDynamicWrwXdlops",
    f"{_IMPLICIT}_ASM_FWD_GTC_XDLOPS_NHWC": "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC",
    f"{_IMPLICIT}_ASM_BWD_GTC_XDLOPS_NHWC": "ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC",
    f"{_IMPLICIT}_ASM_WRW_GTC_XDLOPS_NHWC": "ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC",
    f"{_IMPLICIT}_ASM_FWD_V4R1": "ConvAsmImplicitGemmV4R1DynamicFwd",
    f"{_IMPLICIT}_ASM_FWD_V4R1_1X1": "ConvAsmImplicitGemmV4R1DynamicFwd_1x1",
    f"{_IMPLICIT}_ASM_BWD_V4R1": "ConvAsmImplicitGemmV4R1DynamicBwd",
    f"{_IMPLICIT}_ASM_WRW_V4R1": "ConvAsmImplicitGemmV4R1DynamicWrw",
    f"{_IMPLICIT}_HIP_FWD_V4R1": "ConvHipImplicitGemmV4R1Fwd",
    f"{_IMPLICIT}_HIP_FWD_V4R4": "ConvHipImplicitGemmV4R4Fwd",
    f"{_IMPLICIT}_HIP_FWD_V4R4_XDLOPS": "ConvHipImplicitGemmForwardV4R4Xdlops",
    f"{_IMPLICIT}_HIP_FWD_V4R5_XDLOPS": "ConvHipImplicitGemmForwardV4R5Xdlops",
    f"{_IMPLICIT}_HIP_FWD_V4R4_PADDED_GEMM_XDLOPS": (
        "ConvHipImplicitGemmForwardV4R4Xdlops_Padded_Gemm"
    ),
    f"{_IMPLICIT}_HIP_BWD_V1R1": "ConvHipImplicitGemmBwdDataV1R1",
    f"{_IMPLICIT}_HIP_WRW_V4R1": "ConvHipImplicitGemmV4R1WrW",
    f"{_IMPLICIT}_HIP_WRW_V4R4": "ConvHipImplicitGemmV4R4WrW",
    f"{_IMPLICIT}_HIP_WRW_V4R4_XDLOPS": "ConvHipImplicitGemmWrwV4R4Xdlops",
    f"{_IMPLICIT}_HIP_WRW_V4R4_PADDED_GEMM_XDLOPS": "ConvHipImplicitGemmWrwV4R4Xdlops_Padded_Gemm",
    f"{_WINOGRAD}_3X3": "ConvBinWinograd3x3U",
    f"{_WINOGRAD}_RXS": "ConvBinWinogradRxS",
    f"{_WINOGRAD}_RXS_F3X2": "ConvBinWinogradRxSf3x2",
    f"{_WINOGRAD}_RXS_F2X3": "ConvBinWinogradRxSf2x3",
    f"{_WINOGRAD}_RXS_F2X3_G1": "ConvBinWinogradRxSf2x3g1",
    **{
        f"{_WINOGRAD}_MPASS_F{size.replace('-', 'X')}": f"ConvWinograd3x3MultipassWrW<{size}>"
        for size in _MULTIPASS
    },
    "CONV_FFT": "fft",
}
SWITCHES = {solver: f"MIOPEN_DEBUG_{name}" for name, solver in _SWITCHES.items()}
"""By solver. Some have no switch of their own, such as those of GEMM."""
