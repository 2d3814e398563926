"""A small MIOpen database, written for these tests."""

FIND_DB = "gfx90a68.HIP.3_2_0_abc.ufdb.txt"
PERF_DB = "gfx90a68.HIP.3_2_0_abc.udb.txt"

KEY = "64-56-56-3x3-64-56-56-32-1x1-1x1-1x1-0-NCHW-FP16-F"
WINNER = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"

FIND_LINES = [
    f"{KEY}={WINNER}:0.125,26214400,miopenConvolutionFwdAlgoImplicitGEMM;"
    "ConvBinWinogradRxSf3x2:0.25,0,miopenConvolutionFwdAlgoWinograd;"
    "GemmFwdRest:12.3457,3612672,miopenConvolutionFwdAlgoGEMM",
    "16-4-6-6-1x3x3-8-4-8-8-2-0x0x0-1x1x1-1x1x1-0-NCDHW-FP32-W_g2="
    "miopenConvolutionBwdWeightsAlgoGEMM:GemmWrwUniversal,1.5e-05,4096,rocBlas,<unused>",
    "2-1-1-5x5-8-1-1-4-0x0-1x1-1x1-0-NCHW-FP32-B=GemmBwdRest:3,64,miopenConvolutionBwdDataAlgoGEMM",
]
PERF_LINES = [
    "2x64x56x56x1x3x3x1x64x32x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP16xF="
    f"{WINNER}:fwd,nhwc,fp16,0,1;ConvHipImplicitGemmGroupFwdXdlops:Op<64, Scheduler: Intrawave>",
]


def write_database(folder, name=FIND_DB, lines=FIND_LINES):
    (folder / name).write_text("".join(line + "\n" for line in lines))
    return folder / name
