"""Whatever names a problem finds it again, in the commands and in the search box alike."""

import json
import re
from urllib.parse import urlencode

import pytest

from convcache import Environment, Problem
from support.samples import ENV, conv, timed

ONE_D = Problem.convolution((5, 48, 1, 900), (48, 48, 1, 9), padding=(0, 4))
KEY = "64-56-56-3x3-64-56-56-32-1x1-1x1-1x1-0-NCHW-FP32-F"
DRIVER = "./bin/MIOpenDriver conv -n 32 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1 -t 1"
LOG = f"""MIOpen(HIP): Info [get_device_name] Raw device name: gfx90a
MIOpen(HIP): Command [LogCmdFindConvolution] {DRIVER}
MIOpen(HIP): Info [FindConvFwdAlgorithm] requestAlgoCount = 1, workspace = 4096"""
REPRO = """torch.backends.cudnn.deterministic = {}
torch.backends.cudnn.allow_tf32 = {}
data = torch.randn([32, 64, 56, 56], dtype=torch.float, device='cuda', requires_grad=True)
net = torch.nn.Conv2d(64, 64, kernel_size=[3, 3], padding=[1, 1], stride=[1, 1], groups=1)"""


@pytest.fixture
def server(private_server):
    return private_server


@pytest.fixture
def found(cli, server):
    """The ids that a text finds. The command and the page must agree on them."""

    def found(text):
        page = server.get("/find?" + urlencode({"q": text}))[1]
        listed = {each["fingerprint"] for each in json.loads(cli("lookup", text, "--json").stdout)}
        assert set(re.findall(r"/entries/(\w+)", page)) == listed, text
        return listed

    return found


def ids(*problems):
    return {each.fingerprint.hex() for each in problems}


def test_shapes_in_their_usual_spellings_and_lines_of_a_log(cache, found):
    other = Problem.convolution((2, 8, 9, 7), (4, 8, 1, 1))
    cache.record_many(ENV, [(each, [timed(1, 1.0)]) for each in (conv(), other, ONE_D)])
    for text in (
        "32x64x56x56",
        "56x56",
        "56\N{MULTIPLICATION SIGN}56",
        "(32, 64, 56, 56)",
        "torch.Size([32, 64, 56, 56])",
        "32x64x56x56 * 64x64x3x3",
        "torch.Size([32, 64, 56, 56]), torch.Size([64, 64, 3, 3])",
        LOG,
        LOG.replace("\n", "\r\n"),
        DRIVER.replace(" -k", " \\\n  -k"),
    ):
        assert found(text) == ids(conv()), text
    assert found(f"{KEY}\n8-9-7-1x1-4-9-7-2-0x0-1x1-1x1-0-NCHW-FP32-F") == ids(conv(), other)
    for text in ("5x48x900", "5x48x900 * 48x48x9", "forward f32 NCHW 5x48x900 * 48x48x9 padding=4"):
        assert found(text) == ids(ONE_D), text


def test_every_title_and_every_row_of_list(cli, cache, found):
    problems = [
        conv(),
        conv(variant="deterministic"),
        conv(variant="tf32=off deterministic"),
        conv(variant="long " * 40),
        conv(kind="backward_filter", dtype="bf16", layout="NHWC", stride=2, dilation=(1, 2)),
        conv(kind="forward_bias_activation", activation="relu", conv_scale=0.5),
        Problem.convolution((1, 4, 9), (4, 1, 3), groups=4, dtype="s8", output_dtype="s32"),
        Problem.opaque("matmul 8x8"),
        Problem.opaque("fusion " * 30),
    ]
    cache.record_many(ENV, [(each, [timed(1, 1.0)]) for each in problems])
    assert [found(str(each)) for each in problems] == list(map(ids, problems))
    rows = [x for x in cli("list").stdout.splitlines() if re.match("[0-9a-f]{12} ", x)]
    assert set().union(*map(found, rows)) == ids(*problems)


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_a_1d_layer_is_found_as_it_was_written(cli, cache, library):
    cache.record(Environment("gpu", library, "1"), ONE_D, [timed(12, 1.0)])
    done = cli("lookup", "--input", "5x48x900", "--filter", "48x48x9", "--padding", 4, "--json")
    assert json.loads(done.stdout)[0]["algo_id"] == 12


def test_a_repro_brings_its_settings(cache, found):
    variants = {(False, True): "", (True, True): "deterministic", (False, False): "tf32=off"}
    cache.record_many(ENV, [(conv(variant=x), [timed(1, 1.0)]) for x in variants.values()])
    for settings, variant in variants.items():
        assert found(REPRO.format(*settings)) == ids(conv(variant=variant))


def test_an_ambiguous_text_lists_what_fits_and_changes_nothing(cli, cache, server):
    cache.record_many(ENV, [(conv(n), [timed(1, 1.0)]) for n in (1, 2)])
    before = list(cache.entries(ENV))
    for command in (["pin", "--algo-id", 1], ["forget", "--yes"], ["record", "--name", "a"]):
        said = cli(*command, "56x56", status=1).stderr
        assert all(str(conv(n)) in said for n in (1, 2))
    assert list(cache.entries(ENV)) == before
    assert "2 entries" in server.get("/find?q=56x56")[1]


def test_the_page_explains_a_miss_and_the_directions_that_miss(cache, server):
    cache.record(ENV, conv(), [timed(1, 1.0)])
    page = server.get("/find?" + urlencode({"q": DRIVER.replace("-F 1", "-F 0")}))[1]
    assert "backward_data" in page.partition("Not tuned")[2]
    page = server.get("/find?" + urlencode({"q": KEY.replace("FP32", "FP16")}))[1]
    assert "data_type" in page.partition("Not tuned")[2]


@pytest.mark.parametrize(
    "text",
    [
        "32x64x56x56 * 64x64x3x3 stride=1x2",
        "opaque gemm m=128",
        f"{conv(variant='fused')} relu",
        "input=1x64x56x56 filter=64x64x3x3 input=32x64x56x56 filter=64x64x3x3",
        f"{conv(variant='fused')} and {conv(1)}",
        REPRO.format(False, True).replace("32, 64", "1, 64") + REPRO.format(False, True),
    ],
)
def test_a_text_that_names_another_problem_or_several_deletes_nothing(cli, cache, text):
    stored = conv(1), conv(stride=(2, 1)), conv(variant="fused"), Problem.opaque("gemm")
    cache.record_many(ENV, [(each, [timed(1, 1.0)]) for each in stored])
    cli("forget", "--yes", text, status=None)
    assert len(list(cache.entries(ENV))) == len(stored)


def test_an_id_finds_its_environment_and_a_stray_word_is_named(cli, cache):
    cache.record(ENV, conv(), [timed(1, 1.0)])
    cache.record(Environment("gpu", "miopen"), conv(1), [timed(1, 1.0)])
    assert str(conv()) in cli("lookup", conv().fingerprint.hex()[:12]).stdout
    lookup = "lookup", "--library", "cudnn"
    assert str(conv()) in cli(*lookup, "input 32x64x56x56, weight 64x64x3x3").stdout
    assert "'half' is not" in cli(*lookup, "32x64x56x56 * 64x64x3x3 half", status=1).stderr
    assert "not tuned" in cli(*lookup, str(conv(9)).replace("=1x1", "=1"), status=1).stdout
