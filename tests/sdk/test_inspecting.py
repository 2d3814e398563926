"""The methods that show what the cache holds, and the errors that they raise."""

import pickle

import pytest

import convcache
from convcache import Environment, Measurement, Problem
from convcache._core import limits
from support.docs import code_blocks
from support.samples import ENV, algo_id, conv, timed

NEWER = Environment(ENV.device, ENV.library, "9.24.0")


def test_explain_names_each_kind_of_miss(cache):
    def miss(**limit):
        why = cache.explain(ENV, conv(), **limit)
        assert (why.answer, bool(why.reason)) == (None, True)
        return why.miss, why.wants_tuning, why.entry is not None

    assert miss() == ("unknown_environment", True, False)
    cache.record(ENV, conv(1), [])
    assert miss() == ("not_tuned", True, False)
    cache.record(ENV, conv(), [timed(7, 1.0, workspace=100)], max_workspace=100)
    assert miss(max_workspace=99) == ("nothing_fits", False, True)
    cache.block(ENV, timed(7, 1.0).algorithm)
    assert miss(max_workspace=100) == ("all_withheld", True, True)


def test_explain_neither_reads_nor_changes_the_clients_memory(cache, connect):
    cache.record(ENV, conv(), [timed(1, 2.0)])
    remembered = cache.lookup(ENV, conv())
    connect().record(ENV, conv(), [timed(2, 1.0)])
    why = cache.explain(ENV, conv())
    assert (algo_id(why.answer), why.miss, why.reason) == (2, None, None)
    assert (Problem(why.entry.problem), len(why.entry.candidates)) == (conv(), 2)
    assert cache.lookup(ENV, conv()) == remembered
    assert pickle.loads(pickle.dumps(why)) == why


def test_entries_follow_pages_and_filters(cache, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_ITEMS", 2)
    problems = [
        conv(1),
        conv(2),
        conv(dtype="f16"),
        conv(kind="backward_data"),
        Problem.opaque("x"),
    ]
    cache.record_many(ENV, [(p, [timed(n, 1.0)]) for n, p in enumerate(problems)])

    def listed(env=ENV, **filters):
        return [Problem(entry.problem) for entry in cache.entries(env, **filters)]

    assert listed() == sorted(problems, key=lambda problem: problem.fingerprint)
    assert listed(algorithm="1") == problems[1:2]
    assert listed(dtype="f16") == problems[2:3]
    assert listed(kind="backward_data") == problems[3:4]
    assert listed(fingerprint_prefix=problems[4].fingerprint.hex()[:8]) == problems[4:]
    assert listed(NEWER) == listed(kind="opaque", dtype="f16") == []


def test_listings_and_counts(cache):
    for env in (NEWER, ENV):
        cache.record(env, conv(), [Measurement(name="fft", seconds=1)])
    cache.lookup_many(ENV, [conv(), conv(1), conv(2)])
    assert cache.environments() == [ENV, NEWER]
    assert [(e.entries, e.hits, e.misses) for e in cache.namespace_stats().environments] == [
        (1, 1, 2),
        (1, 0, 0),
    ]
    [ours] = (each for each in cache.namespaces() if each.name == cache.namespace)
    assert (ours.entries, ours.frozen) == (2, False)

    cache.block(ENV, "fft")
    [block] = cache.blocks(ENV)
    assert cache.unblock(ENV, block)
    assert cache.blocks(ENV) == []


def test_diff_follows_pages_up_to_its_limit(cache, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_ITEMS", 2)
    cache.record_many(ENV, [(conv(n), [timed(1, 1.0)]) for n in range(1, 7)])
    cache.record_many(NEWER, [(conv(n), [timed(n // 5 + 1, n)]) for n in range(2, 8)])

    def slowdowns(**options):
        return [each.slowdown for each in cache.diff(ENV, NEWER, **options).differences]

    assert slowdowns() == [6, 5, 4, 3, 2, 0, 0]
    assert slowdowns(limit=3) == [6, 5, 4]
    assert slowdowns(only_changed_winners=True) == [6, 5]
    counts = cache.diff(ENV, NEWER, limit=1)
    assert (counts.total, counts.only_before, counts.only_after) == (7, 1, 1)
    assert not counts.next_page_token


def test_diff_of_namespaces(cache, namespace):
    cache.record(ENV, conv(), [timed(1, 1.0), timed(2, 2.0)])
    cache.freeze(frozen := namespace + "-frozen")
    assert algo_id(cache.pin(ENV, conv(), timed(2, 2.0).algorithm)) == 2
    for sides in [], [ENV]:
        [difference] = cache.diff(*sides, to_namespace=frozen).differences
        assert (algo_id(difference.before), algo_id(difference.after)) == (2, 1)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda cache: cache.explain(ENV, "conv"), "problem"),
        (lambda cache: cache.entries("H100"), "env"),
        (lambda cache: cache.entries(ENV, kind="sideways"), "kind"),
        (lambda cache: cache.entries(ENV, dtype="float"), "dtype"),
        (lambda cache: list(cache.entries(ENV, fingerprint_prefix="xyz")), "fingerprint_prefix"),
        (lambda cache: cache.blocks(None), "env"),
        (lambda cache: cache.diff(ENV), "the same"),
        (lambda cache: cache.diff(after=ENV), "before"),
        (lambda cache: cache.diff(ENV, NEWER, limit=0), "limit"),
    ],
)
def test_a_bad_argument_is_named(cache, call, field):
    with pytest.raises(ValueError, match=field):
        call(cache)


def test_each_failure_has_its_own_error_even_if_the_client_is_not_strict(
    connect, namespace, nobody
):
    cache = connect(strict=False)
    cache.record(ENV, conv(), [timed(1, 1.0)])
    cache.freeze(frozen := namespace + "-frozen")
    with pytest.raises(convcache.BadRequestError):
        cache.pin(ENV, conv(), "absent")
    with pytest.raises(convcache.ForbiddenError, match="frozen"):
        connect(namespace=frozen, strict=False).forget(ENV)
    with pytest.raises(convcache.UnavailableError):
        connect(nobody, strict=False).explain(ENV, conv())


def test_the_documented_example_runs(cache, capsys):
    problem = conv(dtype="f16")
    cache.record(ENV, problem, [timed(1, 1.0, workspace=9)])
    [(_, code)] = code_blocks("docs/sdk.md", "Inspecting the cache")
    exec(code, {"cache": cache, "env": ENV, "conv": problem, "Problem": Problem})
    assert capsys.readouterr().out.splitlines() == [
        cache.explain(ENV, problem, max_workspace=0).reason,
        f"{problem} 1",
    ]
