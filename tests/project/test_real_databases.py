"""AMD's measured databases, checked by a parser that shares no code with the importer."""

import bz2
import json
import sys

import pytest

from convcache import Environment, Problem
from convcache._formats.pasted import problems_in
from support.processes import CONVCACHE, Server, run
from support.samples import shared

# A child of the test process would inherit its peak memory, so a small one stands between.
MEASURE = """import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)"""


def read(path):
    with (bz2.open if path.suffix == ".bz2" else open)(path, "rt") as file:
        return dict(line.strip().split("=") for line in file)


def fastest(value):
    """The solver, time and workspace of the fastest timed item; the first, on a tie."""
    items = [item.replace(":", ",").split(",") for item in value.split(";")]
    items = [item[1:4] if item[0].startswith("miopen") else item[:3] for item in items]
    timed = [(name, float(time), int(size)) for name, time, size in items if float(time) > 0]
    return min(timed, key=lambda item: item[1])


def problem_of(key):
    head, _, groups = key.partition("_g")
    fields, groups = head.split("-"), int(groups or 1)
    rank = 2 if "x" in fields[3] else 3
    first, taps, second = fields[: rank + 1], fields[rank + 1], fields[rank + 2 : 2 * rank + 3]
    batch, padding, stride, dilation, _, layout, *_, dtype, direction = fields[2 * rank + 3 :]
    x, y = (
        [int(n) for n in (batch, *t)] for t in ((first, second)[:: 1 if direction == "F" else -1])
    )
    taps, padding, stride, dilation = (
        [int(n) for n in window.split("x")] for window in (taps, padding, stride, dilation)
    )
    try:
        problem = Problem.convolution(
            x,
            [y[1], x[1] // groups, *taps],
            kind={"F": "forward", "B": "backward_data", "W": "backward_filter"}[direction],
            padding=padding,
            stride=stride,
            dilation=dilation,
            groups=groups,
            dtype={"FP32": "f32", "FP16": "f16", "BF16": "bf16", "INT8": "s8"}[dtype],
            layout=layout,
        )
    except ValueError:
        return Problem.opaque(key)
    return problem if problem.output.dimensions == y else Problem.opaque(key)


@pytest.fixture
def round_trip(connect, namespace, cli, tmp_path):
    """Imports a file in bounded memory, kills the server, then looks up and exports every key."""
    if sys.platform != "linux":
        pytest.skip("needs Linux, to measure memory")

    def round_trip(database_url, name, version, keys, opaque, path=None):
        path = path or shared(f"data/miopen/{name}")
        is_large = keys > 10_000  # Checking all of it would add minutes, and show nothing more.
        lines = list(read(path).items())[:: 20 if is_large else 1]
        winners = {key: fastest(value) for key, value in lines}
        tags = {"backend": "OpenCL"} if "OpenCL" in name else {}
        environment = Environment(name.split(".")[0], "miopen", version, tags)

        with Server(database_url) as server:
            command = [*CONVCACHE, "--server", server.address, "--namespace", namespace]
            done = run(
                sys.executable, "-c", MEASURE, *command, "import", "--json", path, check=True
            )
            [report] = json.loads(done.stdout)
            assert (report["entries"], report["changed"], report["opaque"]) == (keys, keys, opaque)
            assert int(done.stderr) / 1000 < 130
            assert server.peak_megabytes < 170

            server.kill()
            server.start()
            cache = connect(server.address)
            assert cache.namespace_stats().environments[0].entries == keys
            answers = cache.lookup_many(environment, map(problem_of, winners))
            served = [(answer.name, answer.workspace) for answer in answers]
            assert served == [(solver, workspace) for solver, _, workspace in winners.values()]

            if is_large:
                return
            again = cli("import", "--json", path, address=server.address)
            assert json.loads(again.stdout)[0]["changed"] == 0
            cli("export", "--format", "miopen", "--output", "out", address=server.address)

        exported = read(tmp_path / "out" / name.removesuffix(".bz2"))
        assert {key: fastest(value) for key, value in exported.items()} == winners

    return round_trip


@pytest.mark.parametrize(
    ("name", "version", "keys", "opaque"),
    [
        ("gfx900_56.OpenCL.fdb.txt.bz2", "", 1711, 0),
        ("gfx942130.HIP.3_5_2_9d056e8e328.ufdb.txt", "3_5_2_9d056e8e328", 875, 0),
        ("gfx942130.HIP.3_6_0_f18b55d6dcc.ufdb.txt", "3_6_0_f18b55d6dcc", 599, 0),
    ],
)
def test_a_find_db(sqlite_url, round_trip, name, version, keys, opaque):
    round_trip(sqlite_url, name, version, keys, opaque)


@pytest.mark.slow
def test_a_find_db_on_postgresql(postgres, round_trip):
    round_trip(
        postgres.new_database(), "gfx942130.HIP.fdb.txt.bz2", version="", keys=9600, opaque=0
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_large_find_db(sqlite_url, round_trip, tmp_path):
    """A quarter of the largest, which would already pass the bounds if it were kept in memory."""
    name = "gfx90a68.HIP.fdb.txt"
    lines = list(read(shared(f"data/miopen/{name}.bz2")).items())[::4]
    (path := tmp_path / name).write_text("".join(f"{key}={value}\n" for key, value in lines))
    opaque = sum(problem_of(key).kind == "opaque" for key, _ in lines)
    assert opaque
    round_trip(sqlite_url, name, version="", keys=48_398, opaque=opaque, path=path)


def test_a_perf_db_comes_back_as_it_was(cli, tmp_path):
    path = shared("data/miopen/gfx942130.HIP.3_5_2_9d056e8e328.udb.txt")
    assert "926 new or changed" in cli("import", path).stdout
    assert "(0 new or changed" in cli("import", path).stdout
    cli("export", "--format", "miopen", "--output", "out")
    assert read(tmp_path / "out" / path.name) == read(path)


def test_real_driver_lines_name_problems_of_a_real_database():
    flux = shared("data/shapes/flux.single_gpu.txt").read_text().splitlines()
    known = set(
        map(problem_of, read(shared("data/miopen/gfx942130.HIP.3_5_2_9d056e8e328.ufdb.txt")))
    )
    assert {problem for line in flux for problem in problems_in(line)} <= known


@pytest.mark.slow
def test_a_lone_layout_flag_means_all_three_tensors():
    lines = shared("data/shapes/Resnet50_v1.5_FP16_BS256.txt").read_text().splitlines()
    keys = read(shared("data/miopen/gfx90a68.HIP.fdb.txt.bz2"))
    known = {problem_of(key) for key in keys if "NHWC" in key}
    assert sum(problems_in(line)[0] in known for line in lines if "NHWC" in line) == 54
