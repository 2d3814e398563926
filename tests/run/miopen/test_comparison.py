"""MIOpen, alone and under `run`. See support/comparison.py."""

import math
import re

import pytest

from support.comparison import SEEDS, Comparison

SCRIPT = """
def begin_rank(name):
    runtime.setenv(b"STAND_IN_NOISE", name.replace(".", "").encode(), 1)

def run_layer(given):
    flat = len(given["sizes"]) == 1  # As PyTorch does, a 1-D layer gets a height of 1.
    sizes, window, stride, dilation = (
        [1] * flat + given[name] for name in ("sizes", "window", "stride", "dilation")
    )
    ins, outs, groups, way = given["ins"], given["outs"], given["groups"], os.environ["WAY"]
    w = [ins, outs // groups] if given["transposed"] else [outs, ins // groups]
    options = {name: given[name] for name in ("groups", "transposed", "dtype", "nhwc")}
    options |= {"stride": stride, "dilation": dilation, "padding": [0] * flat + given["padding"]}
    options |= {"benchmark": way == "benchmark", "deterministic": os.environ["DETERMINISTIC"]}
    ran = []
    for direction in "FBW":
        conv = Conv(given["batch"], [ins, *sizes], [*w, *window], direction, **options)
        if way == "immediate":
            ran.append(conv.immediate())
        elif way == "find_2":
            ran.append(conv.find_2()[1])
        else:
            how, _ = conv.find(room := int(os.environ["WORKSPACE"]))
            ran.append(picked[0])
            # MIOpen stores no search that skipped a solver for lack of workspace, and Find does
            # not name its solvers. So there is then no answer for the ranks to agree on.
            if how == "searched" and conv.find(room)[0] == "searched":
                ran[-1] = "not stored"
    return ran
"""


class Miopen(Comparison):
    script, cramped = SCRIPT, {"WORKSPACE": 0}

    def draw(self):
        chance, day = self.chance, self.day
        way = chance.choice(["find", "find", "benchmark", "find_2", "immediate", "immediate"])
        self.tuning = {"WAY": chance.choice(["find", "benchmark"])}
        day.settings = {
            "WAY": way,
            "DETERMINISTIC": chance.choice(["", "", 1]),
            "WORKSPACE": chance.choice([2**40, 2**40, 2**40, 2**16]),
            "MIOPEN_DEBUG_CONV_WINOGRAD": chance.choice([1, 1, 1, 0]),
            "STAND_IN_FLAKY": chance.choice([0, 0, 20]),
            "MIOPEN_LOG_LEVEL": 5,
        }
        day.is_reproducible = way == "immediate" and bool(day.settings["DETERMINISTIC"])

    def clock(self, host):
        return {"STAND_IN_SEED": host, "STAND_IN_TICK_NS": 1024 + host}

    def name_of(self, candidate):
        return candidate.name

    def measured(self, host, job, name, sample):
        logged = re.findall(rf"EvaluateInvokers\] {re.escape(name)}: .*: (\S+) [<>]", job.stderr)
        return any(math.isclose(float(ms), sample.seconds * 1000, rel_tol=1e-4) for ms in logged)

    def check_conditions(self, environment, problem):
        settings, tag = self.day.settings, environment.tags.get("restricted", "")
        assert ("CONV_WINOGRAD=0" in tag) == (not settings["MIOPEN_DEBUG_CONV_WINOGRAD"])
        assert ("DETERMINISTIC" in tag) == bool(settings["DETERMINISTIC"])


# With seed 56, one rank may put the served line back while another's search is being read.
@pytest.mark.parametrize("seed", sorted({*SEEDS, 56}))
def test_a_job_is_no_worse_off_under_run(compare, seed):
    compare(Miopen, seed)
