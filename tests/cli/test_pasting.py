"""What people paste from logs and bug reports names the entry that the library itself would use."""

import json
import re

import pytest

from convcache import Environment, Measurement
from convcache._formats.miopen.keys import format_key
from convcache._formats.pasted import problems_in
from convcache._formats.xla import hashes
from support import xla
from support.miopen import FIND_DB, write_database
from support.samples import ENV, conv, shared, timed

LOG = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"
FLAGS = "-n 2 -c 8 -H 9 -W 7 -k 4 -y 3 -x 3 -p 1 -q 1 -F 1"
STEM = "8-9-7-3x3-4-9-7-2-1x1-1x1-1x1-0"
POINTWISE, POINTWISE_STEM = (
    "-n 2 -c 8 -H 9 -W 7 -k 4 -y 1 -x 1 -F 1",
    "8-9-7-1x1-4-9-7-2-0x0-1x1-1x1-0",
)
NHWC = "NHWC-NHWC-NHWC"
REPRO = """RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR
You can try to repro this exception using the following code snippet.

import torch
torch.backends.cudnn.allow_tf32 = True
data = torch.randn([2, 8, 9, 7], dtype=torch.half, device='cuda', requires_grad=True)
net = torch.nn.Conv2d(8, 4, kernel_size=[3, 3], padding=[1, 1, 0], stride=[1, 1, 0], dilation=[1, 1, 0], groups=2)
net = net.cuda().half()
"""  # noqa: E501


def keys(text):
    return [format_key(problem.to_proto()) for problem in problems_in(text)]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (f"{LOG} conv {FLAGS} -M 1", f"{STEM}-NCHW-FP32-F"),
        (f"{LOG} conv {FLAGS} -M 0", f"{STEM}-NCHW-FP32-F_cxTF32"),
        (f"convfp32 --math_type 0 {FLAGS} -g 2", f"{STEM}-NCHW-FP32-F_g2_cxTF32"),
        (f"convbfp16 {FLAGS} -M 0", f"{STEM}-NCHW-BF16-F"),
        (f"MIOPEN_TF32_OVERRIDE=1 A=b conv {FLAGS}", f"{STEM}-NCHW-FP32-F_cxTF32"),
        (
            f"export MIOPEN_TF32_OVERRIDE='1'; MIOpenDriver conv {FLAGS}",
            f"{STEM}-NCHW-FP32-F_cxTF32",
        ),
        (f"MIOPEN_TF32_OVERRIDE=1 MIOpenDriver conv {FLAGS} -M 1", f"{STEM}-NCHW-FP32-F"),
        (f"MIOPEN_TF32_OVERRIDE=0 MIOpenDriver conv {FLAGS}", f"{STEM}-NCHW-FP32-F"),
        (f"MIOPEN_TF32_OVERRIDE=1 MIOPEN_TF32_OVERRIDE=0 conv {FLAGS}", f"{STEM}-NCHW-FP32-F"),
        *(
            (f"{launcher}MIOpenDriver conv {flag} {FLAGS} -M 0", f"{STEM}-NCHW-FP32-F_cxTF32")
            for launcher in ("", "rocprof --stats ./bin/")
            for flag in ("-C $(pwd -P)/c", "-d data(1).bin", '-d "a; b.bin"', "-i `nproc --all`")
        ),
        (f"conv -& 3 '-~' 1 -\\& 1 -# 1 -N 1 -J 1 -Q 1 -d x.bin {FLAGS}", f"{STEM}-NCHW-FP32-F"),
        (f"convint8 {FLAGS}", f"{STEM}-NCHW-INT8INT8INT32-F"),
        (f"conv {FLAGS} -I nhwc -f Nhwc -O nhwc", f"{STEM}-{NHWC}-FP32-F"),
        (f"{LOG} conv {FLAGS} --out_layout NHWC", f"{STEM}-NCHW-NCHW-NHWC-FP32-F"),
        (f"conv {FLAGS} -I NHWC -O NHWC", f"{STEM}-NHWC-NCHW-NHWC-FP32-F"),
        (f"{LOG} conv {POINTWISE} -I NHWC -O NHWC", f"{POINTWISE_STEM}-{NHWC}-FP32-F"),
        (f"{LOG} conv {POINTWISE} -f NHWC", f"{POINTWISE_STEM}-NCHW-FP32-F"),
        (
            f"{LOG} conv -n 2 -c 8 -H 9 -W 7 -k 8 -g 8 -y 7 -x 1 -I NHWC -f NHCW -O NHWC -F 1",
            f"8-9-7-7x1-8-3-7-2-0x0-1x1-1x1-0-{NHWC}-FP32-F_g8",
        ),
        *(
            (f"MIOpenDriver conv {FLAGS}{shell}", f"{STEM}-NCHW-FP32-F")
            for shell in (
                " 2>&1",
                "|tee -a x",
                " > a.log 2>&1 &",
                " &>x",
                "; done",
                " && ls",
                " # -k 9",
            )
        ),
        (f"\x1b[1mMIOpenDriver\x1b[0m conv 2>/dev/null {FLAGS}", f"{STEM}-NCHW-FP32-F"),
        ("problem 8x9x7x3x3x4x9x7x2xNCHWxFP32x1x1x1x1x1x1x1xF and", f"{STEM}-NCHW-FP32-F"),
        (
            "4x5x9x7x1x3x3x8x5x9x7x2xNDHWCxNDHWCxNDHWCxBF16x0x1x1x1x1x1x1x1x1x2xWxDefault",
            "4-5-9-7-1x3x3-8-5-9-7-2-0x1x1-1x1x1-1x1x1-0-NDHWC-NDHWC-NDHWC-BF16-W_g2",
        ),
        (REPRO, f"{STEM}-NCHW-FP16-F_g2"),
        (REPRO.replace("[3, 3]", "(3, 3)"), f"{STEM}-NCHW-FP16-F_g2"),
        (REPRO + ".to(memory_format=torch.channels_last)", f"{STEM}-{NHWC}-FP16-F_g2"),
    ],
)
def test_the_key_that_a_text_names(text, key):
    assert keys(text) == [key]


def test_a_repro_that_runs_backward_names_three_problems():
    assert [key[-4] for key in keys(REPRO + "out.backward(torch.randn_like(out))")] == [*"FBW"]
    with pytest.raises(ValueError, match=r"torch\.unsupported"):
        problems_in(REPRO.replace("torch.half", "torch.unsupported"))
    with pytest.raises(ValueError, match="padding must be in numbers"):
        problems_in(REPRO.replace("[1, 1, 0]", "'same'", 1))


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        ("math-1", "ConvBinWinogradRxSf2x3g1"),
        ("math-0", "ConvHipImplicitGemmGroupFwdXdlops"),
        ("math-0-half", "ConvBinWinogradRxSf3x2"),
        ("override", "ConvHipImplicitGemmGroupFwdXdlops"),
        ("flags", "ConvBinWinogradRxSf2x3g1"),
        ("int8", "GemmFwd1x1_0_1_int8"),
        ("int8-system", "ConvDirectNaiveConvFwd"),
        ("two-layouts", "ConvHipImplicitGemmFwdXdlops"),
        ("one-layout", "ConvDirectNaiveConvFwd"),
        ("shell-pipe", "ConvBinWinogradRxSf2x3g1"),
        ("config", "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"),
    ],
)
def test_lines_in_the_form_of_real_reports(cli, name, solver):
    lines = dict(line.split("\t") for line in shared("cases/lines.tsv").read_text().splitlines())
    cli("import", shared("cases/gfx942130.HIP.3_6_0_cases.ufdb.txt"))
    assert json.loads(cli("lookup", "--json", lines[name]).stdout)[0]["name"] == solver


def test_int8_is_read_as_the_environment_has_it(cli, tmp_path):
    line = f"{STEM}-NCHW-INT8-F=System:1,0,miopenConvolutionFwdAlgoDirect"
    for solver, types in (("System", "INT8"), ("Driver", "INT8INT8INT32")):
        lines = [line.replace("System", solver).replace("INT8", types)]
        cli("import", write_database(tmp_path, lines=lines))
        assert solver in cli("lookup", f"convint8 {FLAGS}").stdout


@pytest.mark.parametrize(("flag", "layout"), [("--fil_layout NDCHW", "NDCHW"), ("", "NCDHW")])
def test_a_3d_key_that_miopen_3_4_did_not_unify_is_found(cli, tmp_path, flag, layout):
    key = f"1-5-9-7-1x1x1-4-5-9-7-2-0x0x0-1x1x1-1x1x1-0-NDHWC-{layout}-NDHWC-FP32-F"
    cli("import", write_database(tmp_path, lines=[f"{key}=Found:1,0,miopenConvolutionFwdAlgoGEMM"]))
    sizes = "-n 2 -c 1 --in_d 5 -H 9 -W 7 -k 4 --fil_d 1 -y 1 -x 1 --spatial_dim 3 -F 1"
    assert "Found" in cli("lookup", f"{LOG} conv {sizes} -I NDHWC {flag} -O NDHWC").stdout


def test_a_negative_time_ranks_last_and_costs_no_other_item(cli, tmp_path):
    times = {"Worst": -2, "Slow": -0.7, "Timed": 5}
    items = (f"{name}:{time},0,miopenConvolutionFwdAlgoGEMM" for name, time in times.items())
    cli("import", write_database(tmp_path, lines=[f"{STEM}-NCHW-FP32-F={';'.join(items)}"]))
    [shown] = json.loads(cli("show", "--json", f"conv {FLAGS}").stdout)
    assert [each["algorithm"] for each in shown["candidates"]] == ["Timed", "Slow", "Worst"]


def test_miopen_is_never_given_an_unknown_workspace_as_zero(cache, cli, tmp_path):
    miopen = Environment("gfx90a68", "miopen", "3_2_0_abc")
    unknown, known = (
        Measurement(name="Gemm", seconds=2),
        Measurement(name="Naive", seconds=1, workspace=0),
    )
    cache.record_many(miopen, [(conv(1), [known, unknown]), (conv(2), [unknown])])
    assert "known workspace" in cli("export", "--format", "miopen", "--output", ".").stderr
    [line] = (tmp_path / FIND_DB).read_text().splitlines()
    assert "Gemm" not in line
    assert "--workspace" in cli("record", f"conv {FLAGS}", "--name", "Gemm", "--time", "1ms").stderr


def as_logged(key):
    """Returns a key as XLA prints the instruction: with names, metadata and unsorted JSON."""
    call, _, config = key.partition(", backend_config=")
    head, operands = call.split(" custom-call(")
    operands = operands.replace("}, f", "} %copy.7, f", 1).replace("}),", "} %bitcast.2),", 1)
    unsorted = json.dumps(dict(reversed(json.loads(config).items())), separators=(",", ":"))
    metadata = 'metadata={op_name="jit(f)/conv[pad=((1, 1)), a=\\"}\\"]" source_line=12}'
    return f"%conv.4 = {head} custom-call({operands}, {metadata}, backend_config={unsorted}"


def test_a_line_without_its_operands_shapes_finds_the_one_key_that_agrees(cli, tmp_path):
    line = "Autotuning failed for HLO: %c = " + re.sub(r"call\(.*?\),", "call(%x, %w),", xla.KEY)
    others = (xla.batch_key(9), xla.KEY.replace("1_1x1_1", "1_1x1_1 rhs_reversal=1x1"))
    entries = [xla.legacy(xla.engine(28)), *(xla.legacy(xla.engine(1), each) for each in others)]
    cli("import", xla.write(tmp_path / "one.pb", *entries))
    assert re.search("algorithm +28\n", cli("lookup", line).stdout)

    wider = xla.legacy(xla.engine(2), xla.KEY.replace(",16]", ",64]"))
    cli("import", xla.write(tmp_path / "two.pb", wider))
    assert re.search(
        r"choose an id:(\n  \w+  forward .*){2}$", cli("lookup", line, status=1).stderr
    )


@pytest.fixture(params=["legacy", "new"])
def imported(request, cli, tmp_path):
    engine = xla.engine(28, tuning_knobs={2: 3})
    entry = (
        xla.legacy(engine) if request.param == "legacy" else xla.new(engine, hashes.of_key(xla.KEY))
    )
    cli("import", xla.write(tmp_path / "dump.pb", entry))


@pytest.mark.usefixtures("imported")
class TestXla:
    @pytest.mark.parametrize(
        "words",
        [
            [f"E alarm.cc:65] Trying algorithm eng11{{k2=1}} for conv {xla.KEY} is taking a while"],
            [f"Conv: {xla.KEY}\nwas slow"],
            [f"INTERNAL: All algorithms tried for {as_logged(xla.KEY)} failed."],
            [f"hlo: {json.dumps(xla.KEY)}"],
            ["--variant", xla.KEY],
            ["--variant", as_logged(xla.KEY)],
        ],
        ids=["alarm", "two lines", "error", "text dump", "key", "instruction"],
    )
    def test_an_instruction_names_its_entry(self, cli, words):
        assert "28{k2=3}" in cli("lookup", *words).stdout
        cli("pin", *words, "--algo-id", 11, "--workspace", 0)
        assert [row["algorithm"] for row in json.loads(cli("list", "--json").stdout)] == ["11"]
        assert "1 entry" in cli("export", "--format", "xla", "--output", "folder/").stdout

    @pytest.mark.parametrize("name", ["eng28{k2=3}", "28{k2=3}", "28", "eng28{}"])
    def test_an_engine_can_be_named_as_it_is_printed(self, cli, name):
        assert json.loads(cli("block", "--json", "--name", name).stdout)["matching_entries"] == 1
        cli("unblock", "--name", name)
        assert "Pinned 28{k2=3}" in cli("pin", xla.KEY, "--name", "eng28{k2=3}").stdout

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            (xla.KEY[:-9], "cut short"),
            ("%c = (f32[1]{0}, u8[0]{0}) custom-call(%a, %b), window={size=1}", "cut short"),
            (re.sub(r"call\(.*?\),", "call(%a, %b),", xla.batch_key(5)), "operands' shapes"),
        ],
    )
    def test_a_part_of_an_instruction_is_refused(self, cli, text, cause):
        assert cause in cli("pin", text, "--algo-id", 1, "--workspace", 0, status=1).stderr


def test_a_key_that_an_old_release_did_not_sort_still_hits(cli, tmp_path):
    call, _, config = xla.KEY.partition(", backend_config=")
    old = f"{call}, backend_config={as_logged(xla.KEY).partition('backend_config=')[2]}"
    assert config not in old
    cli(
        "import",
        xla.write(tmp_path / "dump.pb", xla.legacy(xla.engine(7), old), xla.legacy(xla.engine(8))),
    )
    for text, engine in ((old, 7), (as_logged(xla.KEY), 7), (xla.KEY, 8)):
        assert json.loads(cli("lookup", "--json", text).stdout)[0]["algo_id"] == engine


def test_a_name_that_looks_like_a_number_can_be_blocked_by_that_name(cache, cli):
    renumbered = Measurement(timed(3, 1).algorithm, name="eng9", seconds=3)
    cache.record(ENV, conv(), [Measurement(name="eng7", seconds=1), timed(8, 2.0), renumbered])
    for name in ("eng7", "eng8", "eng9"):
        assert cache.explain(ENV, conv()).answer
        cli("block", "--name", name)
    assert cache.explain(ENV, conv()).miss == "all_withheld"


def test_a_block_says_that_it_ignores_tensor_ops(cache, cli):
    cache.record(ENV, conv(), [timed(1, 1.0)])
    result = cli("block", "--algo-id", 1, "--tensor-ops")
    assert ("Blocked 1 in" in result.stdout, "with and without" in result.stderr) == (True, True)
