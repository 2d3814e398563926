import itertools
import pickle

import pytest

import convcache
from convcache import Environment, Measurement
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.samples import ENV, conv, timed

BLOCKS_ONLY = Environment("new", "cudnn")


@pytest.fixture
def export(cache, cli, tmp_path):
    results = [timed(1, 1.0, 200), timed(2, 2.0, 100), timed(3, 3.0, 0), timed(4, 0.5, 0)]
    cache.record_many(ENV, [(conv(n), results) for n in (1, 2, 3)])
    cache.pin(ENV, conv(2), AlgorithmProto(algo_id=2))
    cache.record(ENV, conv(3), [Measurement(AlgorithmProto(algo_id=1), failed=True)])
    cache.block(ENV, AlgorithmProto(algo_id=4))
    cache.block(BLOCKS_ONLY, "fft")
    cli("export", "--output", "cache.jsonl")
    return tmp_path / "cache.jsonl"


def test_a_snapshot_answers_as_the_server_does(export, cache):
    problems = [conv(n) for n in (1, 2, 3, 4)]
    with convcache.load(str(export)) as loaded:
        snapshot = pickle.loads(pickle.dumps(loaded))
    assert len(snapshot) == 3
    assert snapshot.lookup(ENV, conv(2)).pinned
    for env, limit in itertools.product((ENV, BLOCKS_ONLY), (None, 100, 0)):
        expected = cache.lookup_many(env, problems, max_workspace=limit)
        assert snapshot.lookup_many(env, problems, max_workspace=limit) == expected


def test_pins_and_blocks_survive_an_import(export, cli, namespace):
    cli("import", export, namespace=namespace + "-copy")
    assert (
        cli("export", "--output", "-", namespace=namespace + "-copy").stdout == export.read_text()
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-20], "line 6: not JSON"),
        (lambda text: text.replace('{"end":true}', ""), "line 6: the export was cut short"),
        (lambda text: "", "a native export must start"),
    ],
)
def test_a_damaged_export_is_refused_whole(export, spoil, cause):
    export.write_text(spoil(export.read_text()))
    with pytest.raises(ValueError, match=f"cache.jsonl: {cause}"):
        convcache.load(export)
