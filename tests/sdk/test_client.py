import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import convcache
from convcache import Environment, Measurement, Problem
from convcache.v1.dnn_pb2 import AlgorithmConfigProto, AlgorithmProto
from support.faults import FaultyRelay
from support.samples import ENV, algo_id, conv, timed


def test_the_best_algorithm_that_fits_is_served(cache):
    fast = AlgorithmProto(algo_id=28, tuning_knobs={2: 4})
    results = [Measurement(fast, seconds=41e-6, workspace=25 << 20), timed(1, 60e-6)]
    assert cache.lookup(ENV, conv()) is None
    assert cache.record(ENV, conv(), results) is True

    answer = cache.lookup(ENV, conv())
    fast.workspace_size.value = 25 << 20
    assert answer.config == AlgorithmConfigProto(
        algorithm=fast,
        algorithm_no_scratch={"algo_id": 1, "workspace_size": {}},
        scratch_size=25 << 20,
    )
    assert (answer.name, answer.seconds, answer.workspace) == ("", 41e-6, 25 << 20)
    assert algo_id(cache.lookup(ENV, conv(), max_workspace=1 << 20)) == 1
    assert cache.lookup(Environment(ENV.device, ENV.library, "9.24.0"), conv()) is None


def test_a_bare_config_is_recorded(cache):
    cache.record(ENV, conv(), AlgorithmConfigProto(algorithm={"algo_id": 3}, scratch_size=64))
    answer = cache.lookup(ENV, conv())
    assert (algo_id(answer), answer.seconds, answer.workspace) == (3, None, 64)


def test_native_bytes_come_back(cache):
    cache.record(ENV, Problem.opaque("fusion"), [Measurement(native=b"\0\xff")])
    answer = cache.lookup(ENV, Problem.opaque("fusion"))
    assert (algo_id(answer), answer.native, answer.workspace) == (-1, b"\0\xff", None)


def test_the_config_is_the_callers_own_copy(cache):
    cache.record(ENV, conv(), [timed(1, 1.0)])
    cache.lookup(ENV, conv()).config.algorithm.algo_id = 99
    assert algo_id(cache.lookup(ENV, conv())) == 1


def test_lists_of_any_length_keep_their_order(cache):
    problems = [Problem.opaque(str(n)) for n in range(10_500)]
    pairs = ((problem, [timed(n, 1.0)]) for n, problem in enumerate(problems) if n % 10 == 1)
    assert cache.record_many(ENV, pairs)
    answers = cache.lookup_many(ENV, iter([*problems, problems[1]]))
    assert list(map(algo_id, answers)) == [*(n if n % 10 == 1 else None for n in range(10_500)), 1]
    assert cache.lookup_many(ENV, []) == []


def test_batches_are_split_by_bytes_too(cache):
    natives = {Problem.opaque(str(n)): bytes([n]) * 2**20 for n in range(20)}
    assert cache.record_many(ENV, [(p, [Measurement(native=b)]) for p, b in natives.items()])
    assert [answer.native for answer in cache.lookup_many(ENV, natives)] == list(natives.values())


def test_answers_hold_until_a_refresh(connect):
    job, other = connect(), connect(source="other")
    assert job.lookup(ENV, conv()) is None  # Not remembered.
    other.record(ENV, conv(), [timed(1, 2.0)])
    assert algo_id(job.lookup(ENV, conv())) == 1
    other.record(ENV, conv(), [timed(2, 1.0)])
    assert algo_id(job.lookup(ENV, conv())) == 1
    assert algo_id(job.lookup(ENV, conv(), max_workspace=0)) == 2
    job.refresh()
    assert algo_id(job.lookup(ENV, conv())) == 2


def test_a_write_drops_only_the_answers_that_it_touches(connect):
    job, other = connect(), connect(source="other")
    problems = [conv(1), conv(2)]
    other.record_many(ENV, [(problem, [timed(1, 2.0)]) for problem in problems])
    job.lookup_many(ENV, problems, max_workspace=5)
    other.record_many(ENV, [(problem, [timed(2, 1.0)]) for problem in problems])
    job.record(ENV, conv(1), [timed(3, 9.0)])
    assert list(map(algo_id, job.lookup_many(ENV, problems, max_workspace=5))) == [2, 1]


def test_threads_share_a_client(cache):
    def work(n):
        cache.record(ENV, conv(n), [timed(n, 1.0)])
        return algo_id(cache.lookup(ENV, conv(n)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(1, 65))) == list(range(1, 65))


def test_defaults_come_from_the_environment(server, namespace, cli, monkeypatch):
    monkeypatch.setenv("CONVCACHE_SERVER", server.address)
    monkeypatch.setenv("CONVCACHE_NAMESPACE", namespace)
    monkeypatch.setenv("CONVCACHE_SOURCE", "rack-7")
    with convcache.connect(strict=True) as cache:
        cache.record(ENV, conv(), [timed(1, 1.0)])
    assert '"source":"rack-7"' in cli("export", "--output", "-").stdout


def test_a_bad_pair_raises_after_the_others_are_stored(cache):
    pairs = [
        (conv(1), [timed(1, 1.0)]),
        (conv(2), AlgorithmConfigProto()),
        (conv(3), [timed(3, 1.0)]),
    ]
    with pytest.raises(ValueError, match=r"^config\.algorithm is required \(pair 1\)"):
        cache.record_many(ENV, pairs)
    assert list(map(algo_id, cache.lookup_many(ENV, [conv(1), conv(2), conv(3)]))) == [1, None, 3]


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda cache: cache.lookup("H100", conv()), "env"),
        (lambda cache: cache.lookup(ENV, "conv1"), "problem"),
        (lambda cache: cache.record_many(ENV, {conv(): []}), "pairs"),
        (lambda cache: cache.record_many(ENV, [conv()]), "each of pairs"),
        (lambda cache: cache.get_or_tune(ENV, conv(), []), "tune"),
        (lambda cache: cache.pin(ENV, conv(), 28), "algorithm"),
        (lambda cache: cache.block(ENV, ""), "algorithm"),
        (lambda cache: cache.forget(ENV, conv()), "problems"),
        (lambda cache: cache.prune(90), "unused_for"),
        (lambda cache: cache.freeze(""), "name"),
        (lambda cache: cache.lookup_many(ENV, conv()), "problems"),
        (lambda cache: cache.lookup(ENV, conv(), max_workspace=-1), "max_workspace"),
        (lambda cache: cache.lookup(ENV, conv(), max_workspace=2**64), "max_workspace"),
        (lambda cache: cache.record(ENV, conv(), timed(1, 1.0)), "results"),
        (lambda cache: cache.record(ENV, conv(), AlgorithmProto()), "results"),
        (lambda cache: cache.record(ENV, conv(), [AlgorithmProto()]), "each of results"),
    ],
)
def test_bad_input_raises_even_with_no_server(connect, nobody, call, field):
    with pytest.raises(ValueError, match=f"^{field} "):
        call(connect(nobody, strict=False))


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_compression_shrinks_what_is_sent(server, connect, compression):
    with FaultyRelay(server.address) as relay:
        cache = pickle.loads(pickle.dumps(connect(relay.address, compression=compression)))
        assert cache.record(ENV, Problem.opaque("x" * 100_000), [timed(1, 1.0)])
        cache.close()
        assert (relay.relayed_bytes < 10_000) == bool(compression)
    with pytest.raises(ValueError, match="compression must be"):
        connect(compression="zstd")


@pytest.mark.parametrize("name", convcache.__all__)
def test_the_source_of_each_public_name_can_be_found(name):
    assert f" {name}" in inspect.getsource(getattr(convcache, name))
