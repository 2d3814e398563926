"""Finding a broken host, undoing what it wrote, and keeping it out. On both databases."""

from dataclasses import replace

import pytest

import convcache
from convcache import Problem
from convcache._session import Session
from convcache.v1.service_pb2 import Removal
from support.samples import ENV, Tuner, algo_id, conv, timed

OTHER = replace(ENV, version="next")
ABSURD = [timed(1, 5.0), timed(2, 1.9e-9)]


@pytest.fixture
def server(each_server):
    return each_server


@pytest.fixture(autouse=True)
def broken(connect):
    """It has tuned three problems alone, and spoilt a fourth. Its own database has a fifth."""
    cache = connect(source="broken")
    connect(source="good").get_or_tune_many(ENV, [conv(4), conv(6)], Tuner())
    cache.record_many(ENV, [(conv(n), ABSURD) for n in (1, 2, 4)])
    cache.record(OTHER, conv(3), ABSURD)
    connect(source="sha256:12ab@broken").record(ENV, conv(5), ABSURD)
    return cache


def answers(cache):
    cache.refresh()
    return list(map(algo_id, cache.lookup_many(ENV, [conv(1), conv(4), conv(5), conv(6)])))


def test_the_broken_host_comes_first_and_its_entries_can_be_listed(cache, connect):
    first, second = cache.sources()
    assert (first.name, first.samples, first.sole_answers, first.fastest) == (
        "broken",
        10,
        5,
        1.9e-9,
    )
    assert (second.name, second.sole_answers, second.compared) == ("good", 1, 2)
    assert [source.samples for source in cache.sources(OTHER)] == [2]

    connect(source="broken-2").record(ENV, Problem.opaque("broken"), ABSURD)
    listed = {Problem(entry.problem) for entry in cache.entries(ENV, source="broken")}
    assert listed == {conv(n) for n in (1, 2, 4, 5)}


def test_forgetting_it_ranks_again_and_leaves_the_rest_wanted(cache, broken):
    everything = Removal(samples=10, entries=5, changed_answers=1, lost_answers=4)
    assert cache.forget_source("broken", dry_run=True) == everything
    assert answers(cache) == [2, 2, 2, 1]
    assert cache.forget_source("broken", env=OTHER).entries == 1
    assert cache.forget_source("broken").entries == 4
    assert algo_id(cache.lookup(ENV, conv(4))) == 1
    missed = {
        Problem(w.problem) for env in (ENV, OTHER) for w in cache.wanted(env) if not w.sources
    }
    assert missed == {conv(n) for n in (1, 2, 3, 5)}
    assert cache.get_or_tune(ENV, conv(1), tuner := Tuner())
    assert tuner.calls == [conv(1)]
    assert broken.record(ENV, conv(9), ABSURD)


def test_a_block_keeps_it_out_of_every_kind_of_write_until_it_is_lifted(cache, connect, broken):
    [entry] = cache.entries(ENV, fingerprint_prefix=conv(4).fingerprint.hex())
    assert cache.block_source("broken").samples == 10
    for source in ("broken", "sha256:34cd@broken"):
        with pytest.raises(convcache.Error, match="the source 'broken' is blocked"):
            connect(source=source).record(replace(ENV, device="new"), conv(1), ABSURD)
    Session.of(cache).merge_batch(ENV, [entry])
    assert algo_id(broken.get_or_tune(ENV, conv(1), Tuner(*ABSURD))) == 2
    assert algo_id(broken.get_or_tune(ENV, conv(4), Tuner(*ABSURD), retune=True)) == 1
    with pytest.raises(convcache.ForbiddenError, match="is blocked"):
        broken.tune_wanted(ENV, Tuner())
    assert (answers(cache), cache.environments()) == ([None, 1, None, 1], [ENV])
    assert algo_id(connect(timeout=5).get_or_tune(ENV, conv(1), Tuner())) == 1
    assert convcache.Source("broken", blocked=True) in cache.sources()

    assert (cache.unblock_source("broken"), cache.unblock_source("broken")) == (True, False)
    assert broken.record(ENV, conv(5), ABSURD)


def test_a_block_survives_a_freeze_and_an_export(cache, connect, cli, server, namespace):
    cache.block_source("broken")
    cache.freeze(frozen := f"{namespace}-frozen")
    for change in ("unblock_source", "block_source", "forget_source"):
        with pytest.raises(convcache.ForbiddenError, match="frozen"):
            getattr(connect(namespace=frozen), change)("good")
    cli("export", "--output", "saved.jsonl", namespace=frozen)
    (copy := connect(namespace=f"{namespace}-copy", source="broken")).record(ENV, conv(7), ABSURD)
    cli("import", "saved.jsonl", namespace=copy.namespace)
    assert (answers(copy), copy.lookup(ENV, conv(7))) == ([None, 1, None, 1], None)
    assert copy.sources()[-1].blocked
    assert len(convcache.load("saved.jsonl")) == 2


def test_a_block_is_exported_even_when_it_has_emptied_the_namespace(cache, cli):
    cache.block_source("broken"), cache.block_source("good")
    assert cli("export", "--output", "-").stdout.count("blocked_source") == 2
