"""What the pages say, and to whom, on both databases."""

import base64
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from html import unescape
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcache import Measurement, Problem
from convcache_server.store import open_database
from convcache_server.web.guard import MAX_ADMITTED
from convcache_server.web.plot import time_against_workspace
from support.containers import PATH
from support.entries import entry_of
from support.processes import Server, administer, new_token, run
from support.samples import ENV, conv, eventually, timed

ENTRY = f"/entries/{conv(dtype='f16').fingerprint.hex()}"


@pytest.fixture
def old(site):
    return site.environments()[2]


def numbers(*paths):
    return [path.rpartition("/")[2] for path in paths]


def test_the_overview_counts(site):
    text = site.text("/")
    assert re.match("Overview The last 7 days Time saved .* Hit rate 50.0% Searches 2", text)
    assert f"Namespace {site.hostile} frozen" in text
    assert f"{site.old} Blocked here: {site.hostile}2 62 60.0% 3 1 1" in text


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ({}, "62 entries"),
        ({"kind": "opaque"}, "1 entry"),
        ({"dtype": "f32", "algorithm": "2"}, "20 entries"),
        ({"input": "32x64"}, "2 entries"),
        ({"input": " (2, 64) "}, "1 entry"),
        ({"input": "56\N{MULTIPLICATION SIGN}56", "filter": "3x3", "dtype": "f16"}, "1 entry"),
        ({"filter": "6"}, "No entry matches"),
        ({"algorithm": "%"}, "No entry matches"),
        ({"input": "56 by 56"}, "'56 by 56' is not whole numbers"),
    ],
)
def test_a_search(site, old, search, found):
    assert f" {found}" in site.text(f"{old}?{urlencode(search)}")


def test_pages_hold_each_entry_once_slowest_first(site, old):
    pages = [site.get(f"{old}?kind=forward&page={n}") for n in (1, 2)]
    problems = [conv(dtype="f16"), *map(conv, range(60, 0, -1))]
    assert re.findall(r"/entries/(\w+)", "".join(pages)) == [p.fingerprint.hex() for p in problems]
    assert 'href="?kind=forward&amp;page=2#results"' in pages[0]


def test_the_chart_follows_the_search(site, old):
    assert site.text(f"{old}?dtype=f32").count("20 33.3%") == 3


def test_untimed_opaque_entries_win_nothing_unless_they_are_asked_for(site, old):
    chart = site.text(old).partition("Which algorithms win")[2].partition("62 entries")[0]
    assert (site.hostile in chart, "leaves out 1 untimed opaque entry" in chart) == (False, True)
    assert f"{site.hostile} 1 100.0%" in site.text(f"{old}?kind=opaque")


def test_an_entry_says_what_it_serves_and_why(site, old):
    text = site.text(old + ENTRY)
    for expected in (
        "With no limit on the workspace, it serves gemm : 1 ms, workspace 1 MiB.",
        "The forward pass of a 2-D convolution",
        "A batch of 32, with 64 channels of 56\N{MULTIPLICATION SIGN}56; f16, NCHW",
        f"1. crashes 100 us 64 B withheld: {site.hostile} reported a wrong result",
        f"3. {site.hostile} 2 ms 0 B 2.00x the time host-a 2 ms",
    ):
        assert expected in text
    limited = site.text(f"{old}{ENTRY[:21]}?max_workspace=1KiB")
    assert f"Under a limit of 1 KiB, it serves {site.hostile}" in limited
    assert "gemm 1 ms 1 MiB over the limit" in limited
    assert "(1,048,575 bytes), it serves" in site.text(f"{old}{ENTRY}?max_workspace={2**20 - 1}")


def test_a_comparison(site):
    frozen, _, old, new = numbers(*site.environments())
    text = site.text(f"/diff?before={old}&after={new}")
    assert "Problems in both 62 Changed winner 1 Over 3% slower 1 Over 3% faster 0" in text
    assert f"1 ms gemm 2 ms {site.hostile} 2.00" in text
    assert "No winner changed" in site.text(f"/diff?before={old}&after={frozen}")
    assert re.findall(r'value="(\d+)" selected', site.get(f"/diff?with={new}")) == [old, new]
    assert f"Blocked: {site.hostile}2" in text
    assert "Both sides are the same" in site.text(f"/diff?before={old}&after={old}")
    whole = urlencode({"before_namespace": site.hostile, "after_namespace": "vision"})
    assert "Problems in both 124 Changed winner 0" in site.text(f"/diff?{whole}")


@pytest.mark.parametrize(
    "path",
    [
        "/nowhere",
        "/environments/999",
        "/environments/" + "9" * 30,
        "{old}?page=-1",
        "{old}/entries/ffffffff",
        "{old}/entries/not-hex",
        "/diff?before=1&after=999",
        "/diff?before_namespace=vision&after_namespace=%00",
        "/static/../app.py",
    ],
)
def test_an_unknown_address_is_a_404_with_a_way_on(site, old, path):
    text = site.text(path.format(old=old), 404)
    assert text.startswith("Not Found There is nothing at this address.")
    assert "See what the cache holds now" in text


def test_bad_input_and_writes_are_refused(site, old):
    assert "kind holds a NUL" in site.text(f"{old}?kind=%00", 400)
    assert site.server.get(old, "POST", Authorization=f"Bearer {site.reader}")[0] == 405


def test_every_page_needs_a_token_and_health_does_not(site, old):
    basic = "Basic " + base64.b64encode(f":{site.reader}".encode()).decode()
    for path in ("/", old, old + ENTRY, "/diff", "/environments/999"):
        for headers in ({}, {"Authorization": basic[:-8]}, {"Authorization": "Bearer cct_x"}):
            status, page = site.server.get(path, **headers)
            assert (status, "vision" in page) == (401, False)
    assert site.server.get("/", Authorization=basic)[0] == site.server.get("/readyz")[0] == 200


def test_a_token_sees_only_its_namespaces_until_it_is_revoked(site):
    token = new_token(site.url, "read", "vis*", name="limited")
    hidden, _, old, _ = site.environments()
    for path in ("/", "/diff"):
        assert "frozen" not in site.text(path, token=token)
        assert f"{site.hostile}:" not in site.text(path, token=token)
    site.get(old + ENTRY, token=token)
    for path in (
        hidden,
        hidden + ENTRY,
        "/diff?before={}&after={}".format(*numbers(old, hidden)),
        "/diff?" + urlencode({"before_namespace": site.hostile, "after_namespace": "vision"}),
    ):
        site.get(path, 404, token)
    assert "covers: other" in site.text("/", token=new_token(site.url, "read", "other"))

    administer("token", "revoke", "limited", "--database", site.url)
    eventually(lambda: site.server.get("/", Authorization=f"Bearer {token}")[0] == 401)


def test_an_empty_cache_says_how_to_fill_it_and_odd_entries_still_show(sqlite_url, connect):
    with Server(sqlite_url) as server:
        status, page = server.get("/")
        assert (status, f"HOST:{server.address.split(':')[1]}" in page) == (200, True)
        assert commands_on(page)[0].startswith("convcache --namespace default ")
        assert "takes two environments" in server.get("/diff")[1]

        fused = {"kind": "forward_bias_activation", "activation": "relu", "conv_scale": 2}
        odd = {
            Problem.opaque("k" * 2**20): [Measurement(native=b"\xff")],
            Problem.convolution((1, 4, 9), (4, 1, 3), groups=4, **fused): [],
            conv(kind=99, dtype=99): [timed(1, 5e-324, 2**63 - 1), timed(2, 1e308, None)],
            conv(): [Measurement(name="a", failed=True)],
        }
        connect(server.address).record_many(ENV, odd.items())
        paths = [f"/entries/{problem.fingerprint.hex()}" for problem in odd]
        assert [server.get(f"/environments/1{path}")[0] for path in ("", *paths)] == [200] * 5
        assert "every candidate is withheld" in server.get(f"/environments/1{paths[-1]}")[1]


def test_lookups_in_an_empty_namespace_show(sqlite_url, connect):
    with Server(sqlite_url) as server:
        mistyped = connect(server.address, namespace="prdo")
        mistyped.lookup_many(ENV, [conv(1), conv(2), conv(3)])
        mistyped.namespace_stats()
        assert "3 look-ups in the namespace <bdi>prdo" in server.get("/")[1]

        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(1, 1.0)])
        cache.lookup(ENV, conv())
        cache.namespace_stats()
        assert all(text in server.get("/")[1] for text in ("prdo", "<dd>25.0%"))


def test_a_comparison_is_offered_from_the_older_to_the_newer(sqlite_url, connect):
    with Server(sqlite_url) as server:
        cache = connect(server.address, namespace="a")

        def offered(query=""):
            return re.findall(r'value="([\w-]+)" selected', server.get(f"/diff?{query}")[1])

        for version in ("9.10", "9.8", "9.9"):
            cache.record(replace(ENV, version=version), conv(), [timed(1, 1.0)])
        assert [offered(), offered("with=1"), offered("with=2")] == [["3", "1"]] * 2 + [["2", "3"]]
        cache.freeze("last-month")
        assert "before_namespace=last-month" in server.get("/diff")[1]
        assert offered("before_namespace=last-month") == ["last-month", "a"]


def test_pins_and_blocks_can_be_told_from_an_upgrade(database_url, connect):
    with Server(database_url) as server:
        cache, newer = connect(server.address), replace(ENV, version="10")
        runs = [Measurement(name="a", seconds=1.0), Measurement(name="b", seconds=5.0)]
        for env in (ENV, newer):
            cache.record_many(env, [(conv(1), runs), (conv(2), runs[:1])])
        cache.pin(newer, conv(1), "b")
        assert server.get("/diff?before=1&after=2")[1].count(">pinned<") == 1
        cache.block(newer, "a")
        page = server.get("/environments/2?" + urlencode({"algorithm": "(nothing is served)"}))[1]
        assert re.findall(r"/entries/(\w+)", page) == [conv(2).fingerprint.hex()]


def test_control_characters_are_spelled_out_and_still_searchable(sqlite_url, connect):
    name = "\N{RIGHT-TO-LEFT OVERRIDE}evil"
    with Server(sqlite_url) as server:
        connect(server.address).record(replace(ENV, device=name), conv(), [Measurement(name=name)])
        page = server.get("/environments/1")[1]
    assert "<h1>\\u202eevil" in page
    assert page.count(name) == page.count(f'value="{name}"') == 1


def test_a_comparison_of_large_entries_shows_them_all(sqlite_url, connect):
    with Server(sqlite_url) as server:
        for version in (1, 2):
            pairs = [(Problem.opaque(str(n) * 2**20), [timed(1, version)]) for n in range(5)]
            connect(server.address).record_many(replace(ENV, version=str(version)), pairs)
        assert server.get("/diff?before=1&after=2")[1].count("2.00") == 5


@pytest.mark.parametrize(
    ("options", "as_localhost", "by_another_name"),
    [([], 200, 403), (["--auth", "none"], 200, 200), (["--pages", "off"], 403, 403)],
)
def test_who_gets_pages_with_no_tokens(sqlite_url, options, as_localhost, by_another_name):
    with Server(sqlite_url, *options) as server:
        assert server.get("/", Host="localhost:7412")[0] == as_localhost
        assert server.get("/", Host="cache.example")[0] == by_another_name
        assert server.get("/metrics", Host="cache.example")[0] == 200


def test_slow_pages_leave_room_for_health_checks_and_lookups(postgres, connect):
    url = postgres.new_database()
    with Server(url) as server, closing(open_database(url)) as database:
        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(1, 1.0)])
        assert cache.lookup(ENV, conv())
        cache.refresh()
        with ThreadPoolExecutor(MAX_ADMITTED + 1) as pool:
            with database.write() as connection:
                connection.exec_driver_sql("LOCK TABLE entries")
                pages = [pool.submit(server.get, "/") for _ in range(MAX_ADMITTED + 1)]
                eventually(lambda: any(page.done() for page in pages))
                assert server.get("/healthz")[0] == 200
                assert cache.lookup(ENV, conv())
            assert sorted(page.result()[0] for page in pages) == [200] * MAX_ADMITTED + [503]


@pytest.mark.parametrize(
    ("times", "labels"),
    [
        ([1e-3], ["1 ms", "2 ms"]),
        ([1e-3, 2.45e-3], ["1 ms", "2 ms", "5 ms"]),
        ([3e-5, 0.5], ["10 us", "1 ms", "100 ms", "10 s"]),
    ],
)
def test_a_plot_has_round_ticks(times, labels):
    plot = time_against_workspace(entry_of([timed(n, t, 1024) for n, t in enumerate(times)]), None)
    assert [tick.label for tick in plot.y_ticks] == labels
    assert [tick.label for tick in plot.x_ticks] == ["1 KiB", "2 KiB"]


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.floats(5e-324, 1e308), st.none() | st.integers(0, 2**63 - 1)),
        min_size=1,
        max_size=5,
    )
)
def test_a_plot_keeps_its_marks_inside_and_in_order(runs):
    entry = entry_of([timed(number, *run) for number, run in enumerate(runs)])
    marks = time_against_workspace(entry, entry.candidates[0]).marks
    assert all(0 <= mark.x <= 100 and 0 <= mark.y <= 100 for mark in marks)
    assert [mark.state for mark in marks] == ["served"] + ["other"] * (len(runs) - 1)
    down = [mark.y for mark in sorted(marks, key=lambda mark: -mark.candidate.seconds)]
    known = (mark for mark in marks if mark.candidate.HasField("workspace"))
    across = [mark.x for mark in sorted(known, key=lambda mark: mark.candidate.workspace)]
    assert (down, across) == (sorted(down), sorted(across))


def test_the_wanted_page_lists_misses_and_then_second_opinions(site, old):
    whole, one = site.text("/wanted?namespace=vision"), site.text(f"/wanted?in={numbers(old)[0]}")
    assert f"{conv(99)} missed 1 {site.old}" in whole
    assert one.index(f"{conv(99)} missed 1") < one.index(f"{conv(60)} one source 0")
    assert str(site.new) in site.text("/wanted?namespace=vision&has=9.23")
    assert str(site.new) not in site.text(f"/wanted?in={numbers(old)[0]}&has=9.23")
    assert "Did you mean vision" in site.text("/wanted?namespace=vison", 404)


def test_the_sources_page_counts(site, old):
    assert f"{site.hostile} 0 1 0 0 - - host-a 64 0 62 0 - 10 us" in site.text(
        f"/sources?in={numbers(old)[0]}"
    )
    assert "host-a 128 0 124" in site.text("/sources?namespace=vision")


def test_the_history_is_a_page_and_a_part_of_each_entry(site, old):
    text = site.text("/history?namespace=vision")
    assert f"freeze vision as {site.hostile} 124 entries" in text
    assert "record from host-a 60 new entries" in text
    entry = site.text(old + ENTRY)
    assert f"record from {site.hostile} crashes (100 us) -> gemm (1 ms)" in entry
    assert "60 new entries" not in entry
    site.get("/history?namespace=vision&after=nonsense", 400)


@pytest.mark.parametrize("page", ["wanted", "sources", "history"])
def test_those_pages_keep_to_the_tokens_namespaces(site, old, page):
    token = new_token(site.url, "read", "speech")
    for query in ("namespace=vision", f"in={numbers(old)[0]}", "in=x"):
        site.get(f"/{page}?{query}", 404, token)
    site.get(f"/{page}?namespace=speech", token=token)
    site.get(f"/{page}?namespace=%00", 400)


def commands_on(page):
    page = re.sub("</?nobr>", "", page)
    return [unescape(each) for each in re.findall(r"<(?:code|pre)>(convcache [^<]+ [^<]+)<", page)]


@pytest.mark.parametrize("name", ["vision", "-it's  $HOME", "two\nlines\N{RIGHT-TO-LEFT OVERRIDE}"])
def test_a_pages_commands_act_on_its_namespace(sqlite_url, connect, name):
    def paste(path, word, more=""):
        [command] = (each for each in commands_on(server.get(path)[1]) if f" {word} " in each)
        where = {"PATH": PATH, "CONVCACHE_SERVER": server.address, "CONVCACHE_NAMESPACE": "other"}
        return run("bash", "-c", command + more, env=os.environ | where, check=True).stdout

    env = replace(ENV, tags={"a b": "c'd"})
    with Server(sqlite_url) as server:
        cache = connect(server.address, namespace=name, source="NAME")
        cache.record_many(env, [(conv(n), [timed(1, 1.0)]) for n in range(1, 2002)])
        paste("/diff", "freeze")
        assert connect(server.address, namespace="NAME").environments() == [env]

        cache.record(replace(env, version="next"), conv(), [timed(1, 1.0)])
        query = urlencode({"namespace": name})
        assert len(json.loads(paste(f"/wanted?{query}", "wanted", " --json"))) == 2002
        assert len(json.loads(paste("/wanted?in=1", "wanted", " --json"))) == 2001
        paste(f"/sources?{query}", "block")
        assert [source.blocked for source in cache.sources()] == [True]


def test_every_command_names_a_namespace_and_none_writes_to_a_frozen_one(site):
    frozen, _, old, _ = numbers(*site.environments())
    for name, number, is_frozen in ((site.hostile, frozen, True), ("vision", old, False)):
        commands = set()
        for page in ("wanted", "sources", "history"):
            for query in ({"namespace": name}, {"in": number}):
                path = f"/{page}?{urlencode(query)}"
                assert site.text(path).startswith(f"Namespace {name} frozen") == is_frozen
                commands.update(commands_on(site.get(path)))
        writes = "block --source NAME", "tune --wanted"
        assert commands == {f"convcache --namespace vision {w}" for w in writes if not is_frozen}
