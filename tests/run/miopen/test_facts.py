"""Our keys, driver lines and switches, against what MIOpen logs and does."""

import random
import re

import pytest

from convcache._formats.miopen.driver import parse_line
from convcache._formats.miopen.keys import format_key
from convcache._formats.miopen.switches import SWITCHES
from support.processes import run

SEARCHES = """
for direction in "FBW":
    for x, w, options in [
        ((64, 28, 28), (64, 64, 3, 3), {}),
        ((64, 28, 28), (64, 64, 3, 3), dict(dtype="f16")),
        ((64, 28, 28), (64, 64, 3, 3), dict(stride=[2, 2])),
        ((64, 28, 28), (128, 64, 1, 1), dict(padding=[0, 0])),
        ((64, 28, 28), (64, 64, 1, 1), dict(padding=[0, 0], stride=[2, 2])),
        ((64, 14, 14), (64, 64, 5, 5), dict(padding=[2, 2])),
        ((3, 224, 224), (64, 3, 7, 7), dict(padding=[3, 3], stride=[2, 2])),
        ((3, 227, 227), (64, 3, 11, 11), dict(padding=[0, 0], stride=[4, 4])),
    ]:
        Conv(64, x, w, direction, benchmark=True, **options).find()
"""


def random_cases(count):
    chance = random.Random(1)
    while count:
        rank, groups, is_transposed = *map(chance.choice, ([2, 2, 3], [1, 1, 2, 4])), count % 5 == 0
        sizes, window, padding, stride, dilation = (
            chance.choices(values, k=rank)
            for values in ([1, 1, 7, 12], [1, 1, 2, 3], [0, 0, 1], [1, 1, 2], [1, 1, 1, 2])
        )
        spans = (d * (w - 1) + 1 for d, w in zip(dilation, window, strict=True))
        ins, outs = (groups * chance.choice([1, 2, 3, 8]) for _ in range(2))
        if all(
            (size - 1) * step + span > 2 * pad if is_transposed else size + 2 * pad >= span
            for size, span, pad, step in zip(sizes, spans, padding, stride, strict=True)
        ):
            count -= 1
            channels = (ins, outs // groups) if is_transposed else (outs, ins // groups)
            yield {
                "batch": chance.choice([1, 4]),
                "x": (ins, *sizes),
                "w": (*channels, *window),
                "padding": padding,
                "stride": stride,
                "dilation": dilation,
                "groups": groups,
                "transposed": int(is_transposed),
                "nhwc": chance.random() < 0.5,
                "direction": chance.choice("FBW"),
                "dtype": chance.choice(["f32", "f16"]),
            }


def test_keys_and_driver_lines_are_those_that_miopen_logs(job, stored):
    cases = list(random_cases(300))
    quick = {f"MIOPEN_DEBUG_CONV_{name}": 0 for name in ("GEMM", "WINOGRAD", "IMPLICIT_GEMM")}
    script = (
        "from contextlib import suppress",
        f"for case in {cases}:",
        "    os.write(2, b'CASE\\n')",
        "    with suppress(RuntimeError): find(**case)",
    )
    done = job(*script, MIOPEN_LOG_LEVEL=6, MIOPEN_ENABLE_LOGGING_CMD=1, **quick)
    logged = set()
    for log in done.stderr.split("CASE\n")[1:]:
        if "MIOpen Error" in log:  # No solver takes some layouts.
            continue
        # In the first case, our own look-up that opens the database comes before.
        logged.add(key := re.findall(r"Looking for key (\d+-\S+)", log)[-1])
        [readings] = parse_line(re.search(r".*MIOpenDriver .*", log)[0])
        assert key in [format_key(problem.to_proto()) for problem in readings]

    assert len(logged) > 250
    assert {format_key(entry.problem) for entry in stored.entries} >= logged
    # Only a search whose key the library foresaw is recorded with the time that it took.
    assert [format_key(e.problem) for e in stored.entries if not e.tuning_seconds] == []


@pytest.mark.slow
def test_each_switch_keeps_out_its_solver_and_no_other(stand_in, variables, tmp_path):
    def timed(architecture, solvers):
        folder = tmp_path / f"{architecture}-{len(list(tmp_path.iterdir()))}"
        settings = {"STAND_IN_ARCH": architecture, "MIOPEN_USER_DB_PATH": str(folder)}
        switches = {SWITCHES[solver]: "0" for solver in solvers}
        done = run(*stand_in(SEARCHES), env=variables | settings | switches)
        assert done.returncode == 0, done.stderr
        return set(re.findall(r"[=;]([^:]+):", next(folder.glob("*.ufdb.txt")).read_text()))

    seen, wrong = set(), set()
    # Any two solvers differ in some bit of their places, and so are once on and off.
    keepers = [solver for solver in SWITCHES if "Naive" not in solver]
    halves = [{s for at, s in enumerate(keepers, 1) if at >> bit & 1} for bit in range(6)]
    for architecture in ("gfx900", "gfx906", "gfx908", "gfx90a"):
        seen |= (everything := timed(architecture, ()))
        for off in [*halves, SWITCHES.keys() - keepers]:
            # With some solvers off, MIOpen tries one that it otherwise skips.
            wrong |= (timed(architecture, off) & everything) ^ (everything - off)
    assert (wrong, SWITCHES.keys() - seen) == (set(), set())
