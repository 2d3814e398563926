"""The contract that the store keeps on SQLite and on PostgreSQL alike."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import pytest
import sqlalchemy as sa

from convcache import Environment, Measurement, Problem
from convcache._arguments import record_item
from convcache._core.answer import look_up
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Counts
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.service.lookups import Lookups, Query
from convcache_server.service.usage import UsageCounter
from convcache_server.service.writes import Writes
from convcache_server.store import EnvironmentKey, Store, migrate, open_database
from support.entries import entry_of
from support.samples import ENV, conv, timed

KEY = EnvironmentKey("default", ENV)


@pytest.fixture
def database(database_url):
    with closing(open_database(database_url)) as opened:
        migrate(opened)
        yield opened


@pytest.fixture
def store(database):
    return Store(database)


def record(store, pairs, env_key=KEY, source="host"):
    request = rpc.RecordRequest(
        namespace=env_key.namespace,
        environment=environment_to_proto(env_key.environment),
        source=source,
        items=[record_item(*pair) for pair in pairs],
    )
    return Writes(store).record(request).results


def load(store, problem, env_key=KEY):
    with store.reading(env_key) as contents:
        return contents.entries.load([problem.fingerprint]).get(problem.fingerprint)


def test_an_entry_comes_back_whole_with_its_result(store):
    key, entry = conv().fingerprint, entry_of([timed(1, 1e-300, 2**63 - 1), timed(2, 1e300)])
    with store.writing(KEY) as contents:
        contents.entries.save({key: entry})
    assert load(store, conv()) == entry
    with store.reading(KEY) as contents:
        reply, absent = contents.entries.read("lookup_reply", [key, conv(1).fingerprint])
    assert absent is None
    assert rpc.LookupResponse.FromString(reply).results == [look_up(entry)]


def test_a_failed_transaction_leaves_nothing(store):
    def write_then_fail():
        with store.writing(KEY) as contents:
            contents.entries.save({conv().fingerprint: entry_of([timed(1, 1.0)])})
            raise KeyError

    with pytest.raises(KeyError):
        write_then_fail()
    with store.read() as tables:
        assert tables.environments.of("default") == []


def test_nothing_leaks_between_scopes(store):
    env_keys = [
        KEY,
        EnvironmentKey("Default", ENV),
        EnvironmentKey("default", Environment(ENV.device.lower(), ENV.library, ENV.version)),
        EnvironmentKey("default", Environment(ENV.device, ENV.library, ENV.version + " ")),
        EnvironmentKey("default", Environment(ENV.device, ENV.library, ENV.version, {"a": ""})),
        EnvironmentKey("default", Environment(ENV.device, ENV.library, ENV.version, {"a": "b"})),
        EnvironmentKey("default", Environment(ENV.device, ENV.library, ENV.version, {"ab": ""})),
    ]
    for algo_id, env_key in enumerate(env_keys):
        assert load(store, conv(), env_key) is None
        record(store, [(conv(), [timed(algo_id, 1.0)])], env_key)
    for algo_id, env_key in enumerate(env_keys):
        assert [c.algorithm.algo_id for c in load(store, conv(), env_key).candidates] == [algo_id]


def test_text_stays_text_up_to_its_limits(store):
    text = "'); DROP TABLE entries; -- %s :name \\ \N{SNOWMAN}"
    tags = {f"{n} {text}": "v" * 1024 for n in range(64)}
    env_key = EnvironmentKey(text, Environment(text, "x" * 1024, text, tags))
    problem = Problem.opaque(text + "k" * 2_000_000)
    record(store, [(problem, [Measurement(name=text)])], env_key)
    with store.read() as tables:
        assert tables.environments.of(text) == [env_key]
    assert load(store, problem, env_key).problem.variant == problem.variant


def test_a_batch_may_be_larger_than_a_statement(store):
    problems = [Problem.opaque(str(n)) for n in range(2000)]
    record(store, [(problem, []) for problem in problems])
    with store.reading(KEY) as contents:
        assert len(contents.entries.load(problem.fingerprint for problem in problems)) == 2000


def test_one_batch_may_write_an_entry_twice(store):
    first, second = (conv(), [timed(1, 2.0)]), (conv(), [timed(2, 1.0)])
    assert [r.changed for r in record(store, [first, second, first])] == [True, True, False]
    assert [c.algorithm.algo_id for c in load(store, conv()).candidates] == [2, 1]


def test_concurrent_writers_lose_nothing(database, database_url):
    problems = [conv(batch) for batch in range(1, 4)]

    def write_as(writer):
        # A database each, as separate servers would have. They cross in opposite orders.
        with closing(open_database(database_url)) as own:
            for step in range(10):
                results = [timed(writer * 10 + step, 1.0), timed(1000, 1.0)]
                pairs = [(problem, results) for problem in problems[:: writer % 2 or -1]]
                record(Store(own), pairs, source=str(writer))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_as, range(8)))
    for problem in problems:
        samples = {
            c.algorithm.algo_id: c.samples for c in load(Store(database), problem).candidates
        }
        assert samples.keys() == {*range(80), 1000}
        assert len(samples[1000]) == 8


def test_a_server_that_stalls_in_a_write_is_cut_off(postgres, monkeypatch):
    monkeypatch.setattr("convcache_server.store.database._STALL_SECONDS", 2)
    url = postgres.new_database()
    with closing(open_database(url)) as stalled, closing(open_database(url)) as healthy:
        migrate(healthy)

        def stall_while_another_writes():
            with Store(stalled).writing(KEY) as contents:
                record(Store(healthy), [(conv(), [timed(1, 1.0)])])
                contents.entries.save({conv().fingerprint: entry_of([timed(2, 1.0)])})

        with pytest.raises(DatabaseUnavailableError):
            stall_while_another_writes()
        assert [c.algorithm.algo_id for c in load(Store(healthy), conv()).candidates] == [1]


def test_a_reader_neither_waits_for_a_writer_nor_sees_its_work(store):
    record(store, [(conv(), [timed(1, 1.0)])])
    before = load(store, conv())
    with store.writing(KEY) as contents:
        contents.entries.save({conv().fingerprint: entry_of([timed(2, 1.0)])})
        assert load(store, conv()) == before


def test_what_a_lagging_standby_gave_is_not_remembered_as_new(store, database, monkeypatch):
    lookups = Lookups(store, UsageCounter(store))
    request = rpc.LookupRequest(environment=environment_to_proto(ENV), problems=[conv().to_proto()])

    def served():
        replies = lookups.replies(query := Query.of(request), lookups.catch_up(query.env_key))
        [result] = rpc.LookupResponse.FromString(b"".join(replies)).results
        return result.answer.config.algorithm.algo_id

    record(store, [(conv(), [timed(1, 2.0)])])
    with database.snapshot() as standby, monkeypatch.context() as patch:
        standby.exec_driver_sql("SELECT * FROM entries").all()  # From here on, it lags.
        record(store, [(conv(), [timed(2, 1.0)])])
        patch.setattr(database, "read", lambda: nullcontext(standby))
        assert served() == 1
    assert served() == 2


def test_a_look_up_waits_for_a_failed_connection_only_once(tmp_path):
    attempts = []
    with closing(open_database(f"sqlite:///{tmp_path}/no such folder/convcache.db")) as database:
        sa.event.listen(database._quick, "do_connect", lambda *_: attempts.append(1))
        with pytest.raises(DatabaseUnavailableError):
            Store(database).find(KEY)
    assert len(attempts) == 1


def test_pages_follow_the_fingerprint_and_the_filter(store):
    problems = [conv(n, dtype="f16" if n % 2 else "f32") for n in range(1, 41)]
    record(store, [(problem, [timed(n % 4, 1.0)]) for n, problem in enumerate(problems, 1)])
    everything = sorted(problem.fingerprint for problem in problems)

    def keys(after=b"", size=100, **where):
        with store.reading(KEY) as contents:
            return list(contents.entries.page(rpc.EntryFilter(**where), after, size).entries)

    assert keys() == everything
    assert keys(after=everything[4], size=3) == everything[5:8]
    assert keys(dtype="f16", algorithm="1") == sorted(p.fingerprint for p in problems[::4])
    assert keys(kind="opaque") == []
    assert keys(fingerprint_prefix=everything[7].hex()) == [everything[7]]
    digit = everything[20].hex()[0]
    assert keys(fingerprint_prefix=digit) == [key for key in everything if key.hex()[0] == digit]


def test_usage_adds_up(store):
    record(store, [(conv(), [])])
    usage = Counts(hits=2**40, misses=2, seconds_saved=0.25)
    for _ in range(2):
        with store.write("default") as tables:
            tables.environments.count(KEY, usage, elsewhere=Counts(misses=3))
    with store.read() as tables:
        [(_, stats)] = tables.environments.stats("default", b"")
        assert tables.namespaces.counted_elsewhere("default").misses == 6
    assert (stats.entries, stats.hits, stats.misses, stats.seconds_saved) == (1, 2**41, 4, 0.5)


def test_plain_sql_reads_the_best_algorithm(store, database):
    results = [timed(1, 2e-3), timed(28, 41e-6, 109_194_117_120)]
    record(store, [(conv(dtype="f16"), results), (conv(1), [Measurement(name="fft")])])
    query = """SELECT device, dtype, input_shape, algorithm, algo_id, seconds, workspace
               FROM best_algorithms ORDER BY dtype"""
    with database.read() as connection:
        assert connection.execute(sa.text(query)).all() == [
            (ENV.device, "f16", "32x64x56x56", "28", 28, 41e-6, 109_194_117_120),
            (ENV.device, "f32", "1x64x56x56", "fft", -1, None, None),
        ]


def test_commits_wait_for_the_disk(database, database_url):
    on_sqlite = database_url.startswith("sqlite")
    query = "PRAGMA synchronous" if on_sqlite else "SHOW synchronous_commit"
    with database.write() as connection:
        assert connection.exec_driver_sql(query).scalar() == (2 if on_sqlite else "on")


@pytest.mark.parametrize(
    ("limit", "value", "unmarked"),
    [("_MERGED_AT_ONCE", 4, 1), ("_MAX_WAITING_BYTES", 500, 6), ("_LAST_SAVE_SECONDS", -1, 11)],
)
def test_a_long_sweep_is_marked_as_used_or_the_log_says_not(
    store, database, monkeypatch, caplog, limit, value, unmarked
):
    monkeypatch.setattr(f"convcache_server.service.usage.{limit}", value)
    monkeypatch.setattr("convcache_server.service.usage._MARKED_AT_ONCE", 3)
    problems = [conv(batch) for batch in range(1, 12)]
    record(store, [(problem, []) for problem in problems])
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE entries SET used_at = 0")
    counter = UsageCounter(store)
    for problem in problems[1:]:
        counter.add(KEY, Counts(hits=1), [problem.fingerprint])
    counter.limit_final_save()
    counter.save()
    with store.reading(KEY) as contents:
        assert contents.entries.count_unused(3600) == unmarked
    with store.read() as tables:
        assert [stats.hits for _, stats in tables.environments.stats("default", b"")] == [10]
    assert ("prune may take" in caplog.text) == (unmarked > 1)
