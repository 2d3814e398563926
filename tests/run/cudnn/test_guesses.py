"""`run --suggest`, on the real PyTorch and cuDNN."""

import pytest

from convcache import Measurement
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.cuda.calls import chosen, names

SUGGEST, NEW = ["--suggest"], "spy(lambda: forward(9))"


@pytest.mark.parametrize("benchmark", [True, False])
def test_a_new_size_runs_a_guess_which_is_not_stored(job, searched, stored, benchmark):
    before = stored.entries
    done = job(f"cudnn.benchmark = {benchmark}", NEW, options=SUGGEST, SPY_SEED=2)
    assert set(names(*done.said, "ran")) == {searched[0]}
    assert done.only_summary == "cuDNN: 0 hits, 0 searches, 1 guess"
    assert stored.entries == before


def test_a_guess_that_does_not_build_gives_way_to_the_next_and_then_to_a_search(
    job, searched, stored, cache
):
    environment, problem = stored.environment, stored.problem
    cache.forget(environment)
    runs = [Measurement(AlgorithmProto(algo_id=n), seconds=1, workspace=0) for n in (999, 0)]
    cache.record(environment, problem, runs)
    assert chosen(*job(NEW, options=SUGGEST).said) == "0"
    assert job(NEW, options=SUGGEST, SPY_NO_BUILD="0").summary == "cuDNN: 0 hits, 1 search"
    assert not any(each.withheld for entry in stored.entries for each in entry.candidates)


def test_a_reproducible_job_takes_no_guess(job):
    script = "cudnn.deterministic = True", "forward()", "cudnn.benchmark = False", "forward(9)"
    assert job(*script, options=SUGGEST).summary == "cuDNN: 0 hits, 1 search, 1 miss"
