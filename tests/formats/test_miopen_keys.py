import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcache import Environment, Problem
from convcache._formats.miopen import names
from convcache._formats.miopen.driver_lines import format_line
from convcache._formats.miopen.keys import format_key, parse_key
from convcache._formats.pasted import problems_in
from support import strategies

STEM = {"input": (256, 3, 224, 200), "filter": (64, 3, 7, 5), "stride": 2, "padding": (3, 2)}
FORWARD = "3-224-200-7x5-64-112-100-256-3x2-2x2-1x1-0-NCHW-FP32-F"
DRIVER = "-n 256 -c 3 -H 224 -W 200 -k 64 -y 7 -x 5 -p 3 -q 2 -u 2 -v 2"


def stem(**options):
    return Problem.convolution(**STEM | options)


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        (FORWARD, stem()),
        ("64-112-100-7x5-3-224-200-256-3x2-2x2-1x1-0-NCHW-FP32-B", stem(kind="backward_data")),
        (
            "64-112-100-7x5-3-224-200-256-3x2-2x2-1x1-0-NHWC-NHWC-NHWC-BF16-W",
            stem(kind="backward_filter", layout="NHWC", dtype="bf16"),
        ),
        (FORWARD.replace("FP32", "INT8INT8INT32"), stem(dtype="s8", output_dtype="s32")),
        (FORWARD.replace("NCHW", "NCHW-NHWC-NCHW"), stem(filter_layout="OHWI")),
        (FORWARD + "_cxTF32_si_1-2-3", stem(variant="_cxTF32_si_1-2-3")),
        (
            "12-3-8-5-1x2x3-8-3-9-9-2-0x0x0-1x1x1-1x1x2-0-NDHWC-NDHWC-NDHWC-FP16-B_g4_ciFP8",
            Problem.convolution(
                (2, 8, 3, 9, 9),
                (12, 2, 1, 2, 3),
                kind="backward_data",
                dilation=(1, 1, 2),
                groups=4,
                dtype="f16",
                layout="NHWC",
                variant="_ciFP8",
            ),
        ),
    ],
)
def test_a_key_and_its_problem(key, problem):
    assert Problem(parse_key(key)) == problem
    assert format_key(problem.to_proto()) == key


@pytest.mark.parametrize(
    "key",
    [
        "1-1-1-4x4-512-1-1-128-0x0-1x1-1x1-0-NCHW-FP32-B",
        FORWARD.replace("-0-NCHW", "-1-NCHW"),
        FORWARD.replace("NCHW", "CHWNc-CHWNc-CHWNc"),
        FORWARD.replace("NCHW", "NCHW-NCHW-NCHW"),
        FORWARD.replace("FP32", "FP4"),
        FORWARD.replace("2x2", "0x0"),
        FORWARD.replace("7x5", "7x5x1"),
        FORWARD.replace("256", "9" * 30),
        FORWARD + "_g0",
        FORWARD + "_g1",
        FORWARD + "_g2",
    ],
)
def test_a_key_that_descriptors_cannot_express_is_opaque(key):
    assert Problem(parse_key(key)) == Problem.opaque(key)
    assert format_key(parse_key(key)) == key


@given(
    strategies.convolutions(
        kinds=("forward", "backward_data", "backward_filter"),
        ranks=(2, 3),
        dtype=st.sampled_from(["f16", "bf16", "f32", "s8"]),
        layout=st.sampled_from(["NCHW", "NHWC"]),
        variant=st.sampled_from(["", "_cxTF32"]),
    )
)
def test_problems_survive_their_keys_and_their_driver_lines(problem):
    assert Problem(parse_key(format_key(problem.to_proto()))) == problem
    if not problem.to_proto().variant and " s8 " not in str(problem):  # Its line gives s32.
        assert problems_in(format_line(problem)) == [problem]


@pytest.mark.parametrize(
    "problem",
    [
        stem(kind="forward_bias_activation"),
        stem(dtype="c64"),
        stem(layout="HWCN"),
        stem(variant="a=b"),
        stem(variant="_g2"),
        Problem.convolution((1, 1, 9), (1, 1, 3)),
        Problem.opaque("fusion"),
    ],
)
def test_some_problems_have_no_key(problem):
    assert format_key(problem.to_proto()) is None


@pytest.mark.parametrize(
    "text",
    [
        f" {FORWARD}\r\n",
        f'"{FORWARD}".',
        f"{FORWARD}=GemmFwdRest:1,0,miopenConvolutionFwdAlgoGEMM",
        f"MIOpen(HIP): Info2 [FindRecord] Looking for key {FORWARD} in file gfx90a68.HIP.fdb.txt",
        f"MIOpen(HIP): Info [SetValues] {FORWARD}, content inserted: x",
        f"conv1: {FORWARD}",
        f"conv {DRIVER} -F 1 --in_cast_type -1",
        f"./bin/MIOpenDriver conv {DRIVER} \\\n  -m conv -g 1 -F 1 -t 1 -S -1",
        f"[rank3]: MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {DRIVER} -F 1",
        f"MIOpenDriver.exe conv {DRIVER} --forw 1 --spatial_dim 2 --conv_stride_d 0 --in_d 1",
    ],
)
def test_a_problem_is_found_in_what_users_paste(text):
    assert problems_in(text) == [stem()]


@pytest.mark.parametrize(
    ("line", "problems"),
    [
        (
            f"convfp16 {DRIVER}",
            [stem(dtype="f16", kind=k) for k in ("forward", "backward_data", "backward_filter")],
        ),
        (f"conv {DRIVER} -F 5", [stem(), stem(kind="backward_filter")]),
        (f"convbfp16 {DRIVER} -F 1 --out_layout NHWC", [stem(dtype="bf16", layout="NHWC")]),
        (f"conv {DRIVER} -F 1 -I NCHW -f NHWC -O NCHW", [stem(filter_layout="OHWI")]),
        (f"convint8 {DRIVER} -F 1", [stem(dtype="s8", output_dtype="s32")]),
        ("conv -F 1", [Problem.convolution((100, 3, 32, 32), (32, 3, 3, 3))]),
        (
            "conv -F 1 -c 4 -g 2 --spatial_dim 3 --in_d 8 --fil_d 2 --pad_d 1 --dilation_d 2",
            [
                Problem.convolution(
                    (100, 4, 8, 32, 32),
                    (32, 2, 2, 3, 3),
                    padding=(1, 0, 0),
                    dilation=(2, 1, 1),
                    groups=2,
                )
            ],
        ),
        (
            "conv -m trans -F 3 -n 256 -c 64 -H 112 -W 100 -k 3 -y 7 -x 5 -p 3 -q 2"
            " -u 2 -v 2 -Y 1 -X 1",
            [stem(kind="backward_data"), stem()],
        ),
        (
            "[LogCmdConvolution] MIOpenDriver conv -m trans -F 4 -c 8 -k 4 -g 2",
            [Problem.convolution((100, 8, 34, 34), (8, 4, 3, 3), groups=2, kind="backward_filter")],
        ),
    ],
)
def test_driver_lines(line, problems):
    assert problems_in(line) == problems


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("resnet50", "no MIOpen key"),
        (FORWARD[:-2], "no MIOpen key"),
        ("MIOpenDriver bnormfp16 -n 1", "must run one of conv"),
        ("conv -n", "each flag takes one value"),
        ("conv -n many", "--batchsize must be a whole number"),
        ("conv -F 8", "--forw"),
        ("conv -g 0", "--group_count"),
        ("conv -c 3 -g 2", "filter takes"),
        ("conv -z same", "--pad_mode"),
        ("conv -I CHWN", "--in_layout"),
        ("conv --in_cast_type fp8", "give the MIOpen key"),
        ("conv -m trans -c 8 -k 4 -g 2", "logs -k for one group"),
    ],
)
def test_what_is_not_understood_says_why(text, cause):
    with pytest.raises(ValueError, match=cause):
        problems_in(text)


@pytest.mark.parametrize(
    ("name", "device", "version", "tags"),
    [
        ("gfx90a68.HIP.fdb.txt", "gfx90a68", "", {}),
        ("gfx90a68.db.txt", "gfx90a68", "", {}),
        ("gfx900_56.OpenCL.fdb.txt", "gfx900_56", "", {"backend": "OpenCL"}),
        ("gfx942130.HIP.3_5_2_9d05.udb.txt", "gfx942130", "3_5_2_9d05", {}),
        ("gfx906_sramecc_xnack_60.HIP.2_18_0_.ufdb.txt", "gfx906_sramecc_xnack_60", "2_18_0_", {}),
        ("gfx90a_xnack68.HIP.2_1_0.ufdb.txt", "gfx90a_xnack68", "2_1_0", {}),
        ("gfx906_60.HIP.2_6_0_81-rocm-rel-3.7.ufdb.txt", "gfx906_60", "2_6_0_81-rocm-rel-3.7", {}),
    ],
)
def test_a_file_name_and_its_environment(name, device, version, tags):
    environment = Environment(device, "miopen", version, tags)
    assert names.environment_of(name, None, None) == environment
    assert name in names.file_names(environment)


@pytest.mark.parametrize(
    "name",
    [
        "tuning.txt",
        "backup.HIP.fdb.txt",
        "gfx90a68_old.HIP.fdb.txt",
        "gfx90a68.HIP.fdb (1).txt",
        "gfx90a68.HIP.ufdb.txt",
    ],
)
def test_a_renamed_file_says_nothing(name):
    assert names.environment_of(name, None, None) is None


def test_a_given_device_keeps_what_a_renamed_file_still_says():
    found = names.environment_of("copy of gfx906.OpenCL.2_1_0.ufdb (1).txt", "gfx906_60", None)
    assert found == Environment("gfx906_60", "miopen", "2_1_0", {"backend": "OpenCL"})
