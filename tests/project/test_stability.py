import pytest

import stability
from support.samples import shared


@pytest.mark.slow
def test_answers_flip_3_times_less_often_than_under_simpler_rules():
    truths = stability.true_times(shared("data/miopen/gfx942130.HIP.fdb.txt.bz2"))[::16]
    scores = stability.simulate(truths, slow_hosts=True)
    ours = scores[stability.convcache]
    assert 0 < 3 * ours.flips <= scores[stability.lowest_wins].flips
    assert 3 * ours.flips <= scores[stability.last_write_wins].flips
    assert ours.slowdown < 1.003
