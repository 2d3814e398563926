import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """Two test workers share the machine."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    """Each test stands for a new job, which has not been warned of anything yet."""
    monkeypatch.setattr("convcache.torch._faults._warned_of", set())


@pytest.fixture
def serving(cache):
    """Tunes a model with the cache rigged to serve one algorithm, so that no race is run."""
    import convcache.torch
    from convcache import Measurement

    class Rigged(type(cache)):
        def get_or_tune_many(self, env, problems, _tune, **options):
            rigged = [Measurement(name=self.algorithm, seconds=1, workspace=0)]
            return super().get_or_tune_many(env, problems, lambda _: rigged, **options)

    def serving(algorithm, model, *inputs, **options):
        cache.__class__, cache.algorithm = Rigged, algorithm
        cache.forget(convcache.torch.environment())
        return convcache.torch.tune(model, *inputs, cache=cache, **options)

    return serving


@pytest.fixture
def runs(monkeypatch):
    """The names of the candidates that have run."""
    from convcache.torch._algorithms.candidate import Runner
    from convcache.torch._algorithms.candidates import CANDIDATES

    names = {kind: name for named in CANDIDATES.values() for name, kind in named.items()}
    seen, call = [], Runner.__call__

    def spy(runner, *operands):
        seen.append(names[type(runner.candidate)])
        return call(runner, *operands)

    monkeypatch.setattr(Runner, "__call__", spy)
    return seen
