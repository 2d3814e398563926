"""PyTorch and cuDNN, alone and under `run`. See support/comparison.py."""

import pytest

from convcache._core.summary import describe_algorithm
from support.comparison import SEEDS, Comparison

SCRIPT = """
def begin_rank(name):
    os.environ["SPY_NOISE"] = name.replace(".", "")
    os.environ["SPY_LOG"] = f"calls-{name}"
    flags = os.environ["FLAGS"].split()
    cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = (
        each in flags for each in ("benchmark", "deterministic", "tf32")
    )
    cudnn.benchmark_limit = int(os.environ["BENCHMARK_LIMIT"])

def run_layer(given):
    rank = len(given["sizes"])
    dtype = {"f32": "float", "f16": "half", "bf16": "bfloat16"}[given["dtype"]]
    kind = getattr(nn, f"Conv{'Transpose' * given['transposed']}{rank}d")
    window = {name: given[name] for name in ("stride", "padding", "dilation", "groups")}
    place = {"device": "cuda", "dtype": getattr(torch, dtype)}
    layer = kind(given["ins"], given["outs"], given["window"], **window, bias=False, **place)
    x = torch.empty(given["batch"], given["ins"], *given["sizes"], **place)
    if given["nhwc"] and rank > 1:
        x = x.contiguous(memory_format=[torch.channels_last, torch.channels_last_3d][rank - 2])
    for _ in range(2):  # The second time, it runs just what it has chosen.
        (log := Path(os.environ["SPY_LOG"])).write_text("")
        y = layer(x.requires_grad_())
        torch.autograd.grad(y, [x, layer.weight], torch.empty_like(y))
    return [line.split()[1] for line in log.read_text().splitlines() if line.startswith("ran")]
"""


class Cudnn(Comparison):
    script, cramped = SCRIPT, {"STAND_IN_MEMORY_MB": 24}

    def draw(self):
        chance, day = self.chance, self.day
        odds = {"benchmark": 0.7, "deterministic": 0.35, "tf32": 0.7}
        self.flags = flags = [name for name, share in odds.items() if chance.random() < share]
        self.tuning = {"FLAGS": " ".join(["benchmark", *flags])}
        day.is_reproducible = "deterministic" in flags and "benchmark" not in flags
        day.settings = {
            "FLAGS": " ".join(flags),
            "BENCHMARK_LIMIT": chance.choice([10, 10, 10, 0, 1, 3]),
            "STAND_IN_MEMORY_MB": chance.choice([81920, 81920, 24, 48]),
            "CUDNN_CONV_WSCAP_DBG": chance.choice(["", "", "", 1]),
            "SPY_FLAKY": chance.choice([0, 0, 10, 30]),
            # If the served plan fails only then, ranks that both searched each go by their own
            # times.
            "SPY_FLAKY_LATER": chance.choice([0, 0, 20]) if day.max_wait else 0,
        }
        # If its last plan fails, a rank that searched without waiting can reach the fleet's answer
        # only by refusing faster plans. The hook never refuses all but one. See docs/cudnn.md.
        self.can_agree = bool(day.max_wait or not day.settings["SPY_FLAKY"])

    def clock(self, host):
        """Each host's clock has a tick of its own, which tells whose a time is."""
        return {"SPY_SEED": host, "SPY_TICK_NS": 1024 + host, "SPY_TIMES": f"times-{host}"}

    def name_of(self, candidate):
        return describe_algorithm(candidate.algorithm)

    def measured(self, host, job, name, sample):
        if not sample.seconds:
            return self.day.settings["SPY_FLAKY"] or self.day.settings["SPY_FLAKY_LATER"]
        times = (self.folder / f"times-{host}").read_text().splitlines()
        return f"{name} {sample.seconds * 1e9:.0f}" in times

    def check_conditions(self, environment, problem):
        settings, details = self.day.settings, problem.variant.split()
        assert ("restricted" in environment.tags) == bool(settings["CUDNN_CONV_WSCAP_DBG"])
        assert ("deterministic" in details) == ("deterministic" in self.flags)
        assert ("tf32=off" in details) == (
            "f32" in str(problem).split() and "tf32" not in self.flags
        )
        limit = settings["BENCHMARK_LIMIT"]
        assert (f"benchmark_limit={limit}" in details) == (limit != 10)


@pytest.fixture
def variables(variables, on_stand_in):
    return variables | on_stand_in


@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_is_no_worse_off_under_run(compare, seed):
    compare(Cudnn, seed)


def test_a_resnet_50_trains_cold_and_then_warm_on_a_bad_day(job):
    script = (
        "import torchvision",
        "model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)",
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
        "def step():",
        "    with torch.autocast('cuda', torch.bfloat16):",
        "        loss = model(torch.empty(32, 3, 224, 224, device='cuda')).float().mean()",
        "    optimizer.zero_grad(), loss.backward(), optimizer.step()",
        "step(), spy(step)",
    )
    day = {"SPY_TICK_NS": 1024, "SPY_FLAKY": 10, "STAND_IN_MEMORY_MB": 2500}
    cold, warm = (job(*script, **day, SPY_SEED=n, SPY_NOISE=n) for n in (1, 2))
    assert cold.only_summary == "cuDNN: 0 hits, 68 searches"
    assert warm.only_summary == "cuDNN: 68 hits, 0 searches"
    assert warm.said == cold.said
