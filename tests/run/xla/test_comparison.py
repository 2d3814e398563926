"""No JAX job is worse off under `run`. support/comparison.py has the checks."""

import re
from functools import partial

import pytest

from convcache._core.summary import describe_algorithm
from convcache.v1 import cache_pb2 as pb
from support import xla_gpu
from support.comparison import SEEDS, Comparison

SCRIPT = """
import warnings
warnings.filterwarnings("ignore", "os.fork")
def begin_rank(name):
    os.environ["SPY_LOG"] = f"calls-{name}"
def run_layer(layer):
    rank, groups = len(layer["sizes"]), layer["groups"]
    steps = {"lhs_dilation" if layer["transposed"] else "window_strides": layer["stride"]}
    spatial = "DHW"[3 - rank :]
    layout = f"N{spatial}C" if layer["nhwc"] else f"NC{spatial}"
    sizes = [*layer["sizes"], layer["ins"]] if layer["nhwc"] else [layer["ins"], *layer["sizes"]]
    spans = [d * (w - 1) for d, w in zip(layer["dilation"], layer["window"])]
    pads = [s - p if layer["transposed"] else p for s, p in zip(spans, layer["padding"])]
    def function(x, w):
        return jax.lax.conv_general_dilated(
            x, w, padding=[(max(p, 0),) * 2 for p in pads], rhs_dilation=layer["dilation"],
            dimension_numbers=(layout, f"OI{spatial}", layout), feature_group_count=groups,
            **{"window_strides": [1] * rank} | steps,
        )
    dtype = {"f32": np.float32, "f16": np.float16, "bf16": jax.numpy.bfloat16}[layer["dtype"]]
    shapes = [layer["batch"], *sizes], [layer["outs"], layer["ins"] // groups, *layer["window"]]
    return observe(function, *shapes, dtype=dtype)["ran"]
"""


class Xla(Comparison):
    script, takes_guesses = SCRIPT, False

    def __init__(self, *arguments, **things):
        self.tuning = self.cramped = {"XLA_FLAGS": ""}
        super().__init__(*arguments, **things)

    def draw(self):
        day, chance = self.day, self.chance
        # Each process takes seconds for a layer.
        day.layers, day.ranks = day.layers[:2], min(day.ranks, 2)
        day.is_reproducible = chance.random() < 0.2
        day.settings = {"SPY_TICK_NS": 1024, "SPY_NO_RUN": chance.choice(["none", "6*", "*k2=0*"])}
        if day.is_reproducible:
            day.settings["XLA_FLAGS"] = "--xla_gpu_deterministic_ops"
            day.settings["SPY_NO_RUN"] = "none"
        elif not day.max_wait and day.hosts * day.ranks > 1:
            day.max_wait = 120  # XLA runs its own pick, so ranks agree only by waiting.

    def clock(self, host):
        return {"SPY_SEED": host, "SPY_NOISE": host, "SPY_TIMES": self.folder / f"times-{host}"}

    def name_of(self, candidate):
        is_an_engine = candidate.HasField("algorithm")
        return describe_algorithm(candidate.algorithm) if is_an_engine else candidate.native

    def measured(self, host, _job, name, sample):
        lines = (self.folder / f"times-{host}").read_text().splitlines()
        # XLA may leave out a knob of -1, which means that cuDNN chooses.
        plain = partial(re.sub, r"k\d+=-1,", "")
        times = [plain(line).rpartition(" ") for line in lines]
        own = [int(ns) for plan, _, ns in times if isinstance(name, bytes) or plan == plain(name)]
        assert own, f"{name} is not among {lines}"
        # XLA may take the mean of several readings.
        return (
            sample.outcome == pb.OUTCOME_OK and min(own) - 2 <= sample.seconds * 1e9 <= max(own) + 2
        )

    def check_conditions(self, environment, _problem):
        assert environment.library == "xla"
        assert not self.day.is_reproducible


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("seed", "release"),
    [(seed, xla_gpu.RELEASES[seed % 2]) for seed in (SEEDS if len(SEEDS) > 6 else SEEDS[1:3])],
)
def test_a_job_is_no_worse_off_under_run(compare, seed):
    compare(Xla, seed)
