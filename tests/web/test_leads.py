"""The pages lead to what an operator would ask about next."""

import json
import re
from dataclasses import replace
from html import unescape

import pytest

from convcache import Problem
from convcache._core.environment import environment_to_proto
from convcache._display import units
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from support.samples import ENV, conv, timed

RUNS = [timed(1, 1.0), timed(2, 2.0)]


@pytest.fixture
def server(private_server):
    return private_server


@pytest.fixture
def namespace():
    return "default"


@pytest.fixture
def page(server):
    def page(path):
        status, text = server.get(path)
        assert status == 200, path
        return text

    return page


def text_of(page):
    return " ".join(unescape(re.sub("<[^>]*>", " ", page.partition("<main>")[2])).split())


def link(page, text):
    return unescape(re.search(rf'href="([^"#]*)[^"]*">(?:<bdi>)?{text}<', page)[1])


def listed(page):
    return re.findall(r"/entries/(\w+)", page)


def ids(*batches):
    return [conv(each).fingerprint.hex() for each in batches]


def test_a_source_leads_to_the_answers_that_rest_on_it(connect, cli, page):
    connect(source="good").record_many(ENV, [(conv(n), RUNS) for n in (1, 2)])
    suspect = [(conv(1), RUNS), (conv(2), [timed(1, 0.01)]), (conv(3), RUNS)]
    connect(source="suspect").record_many(ENV, suspect)
    [sole] = re.findall(r'href="([^"]*name=suspect[^"]*sole=on[^"]*)"><bdi>2<', page("/sources"))
    assert set(listed(page(unescape(sole)))) == set(ids(2, 3))
    rows = json.loads(cli("list", "--source", "suspect", "--sole", "--json").stdout)
    assert {each["fingerprint"] for each in rows} == set(ids(2, 3))


def test_the_wanted_list_has_the_commands_misses_and_what_a_block_has_emptied(cache, cli, page):
    cache.record(ENV, conv(1), RUNS[:1])
    cli("block", "--algo-id", 1)
    cli("lookup", "--input", "2x64x56x56", "--filter", "64x64x3x3", "--padding", 1, status=1)
    assert {Problem(each.problem) for each in cache.wanted(ENV)} == {conv(1), conv(2)}
    assert all(f"{conv(n)} missed" in text_of(page("/wanted")) for n in (1, 2))


def test_a_comparison_pairs_a_frozen_copy_with_its_origin_and_lists_blocked_sources(
    cache, connect, cli, page
):
    for each in (cache, connect(namespace="zoo")):
        each.record(ENV, conv(), RUNS)
    cache.block(ENV, "old")
    cache.freeze("copy")
    cache.block_source("broken")
    offered = page(link(page("/diff"), "compare two namespaces"))
    assert re.findall(r'value="(\w+)" selected', offered) == ["copy", "default"]
    assert "broken" in text_of(page("/diff?before_namespace=copy&after_namespace=default"))
    assert "broken" in cli("diff", "--to-namespace", "copy").stdout

    cache.block(replace(ENV, version="only here"), "unused")
    assert "unused" not in page("/diff?before_namespace=default&after_namespace=copy")


def test_what_is_emptied_keeps_its_counts_and_its_history(cache, page):
    cache.record(ENV, conv(), RUNS)
    cache.freeze("copy")
    cache.lookup_many(ENV, map(conv, (32, 1, 2, 3)))
    cache.namespace_stats()
    cache.forget(ENV)
    assert "Hit rate 25.0%" in text_of(overview := page("/"))
    assert "forget" in page(link(overview, "its history"))
    assert "1 difference" in text_of(page("/diff?before_namespace=copy&after_namespace=default"))
    assert listed(page("/history")) == []  # No link leads to a forgotten entry.


def test_controls_are_hard_to_miss(cache, page):
    cache.record_many(ENV, [(conv(1), [timed(1, 1e-6)]), (conv(2), RUNS), (conv(3), RUNS[1:])])
    cache.pin(ENV, conv(2), RUNS[0].algorithm)
    cache.block(ENV, RUNS[0].algorithm)
    assert "Blocked here: algorithm 1" in text_of(overview := page("/"))
    assert listed(page(link(overview, "1 entry serves nothing"))) == ids(1)
    assert listed(environment := page("/environments/1"))[0] == ids(1)[0]
    assert "pin not served" in text_of(environment)


def test_a_block_does_not_bury_the_history_which_can_be_searched(cache, cli, page):
    cache.record_many(ENV, [(conv(n), RUNS) for n in range(1, 121)])
    cache.pin(ENV, conv(1), RUNS[1].algorithm, reason="steadier")
    cache.block(ENV, RUNS[0].algorithm)
    assert "steadier" in page("/history")
    assert "steadier" not in (everything := page("/history?show=all"))
    assert "Newest" in page("/history" + link(everything, "Older"))
    assert listed(page("/history?has=steadier&show=all")) == ids(1)
    events = json.loads(cli("history", "--controls", "--json").stdout)
    assert [each["action"] for each in events] == ["block", "pin"]


def test_entries_can_be_filtered_by_their_kernel(cache, page):
    row = Problem.convolution((1, 1, 8, 8), (40, 1, 1, 3))
    square = Problem.convolution((1, 1, 8, 8), (40, 1, 3, 3))
    cache.record_many(ENV, [(row, RUNS), (square, RUNS)])
    assert listed(page("/environments/1?kernel=1x3")) == [row.fingerprint.hex()]


def test_jobs_lead_to_their_layers_and_back(cache, stub, page):
    cache.record(ENV, conv(), RUNS)
    where, name = environment_to_proto(ENV), "<train>"
    launcher = pb.Launcher(id="a", job=name, launch="x", exit_status=0, causes={"it is new": 1})
    launcher.began.GetCurrentTime(), launcher.counted.GetCurrentTime()
    launcher.environments.add(environment=where, counts=pb.Counts(hits=1, seconds_saved=90))
    used = pb.JobProblems(job=name, environment=where)
    used.problems.add(fingerprint=conv().fingerprint, problem=str(conv()), outcome="hit")
    stub.ReportUsage(rpc.ReportUsageRequest(launchers=[launcher], problems=[used]))
    cache.namespace_stats()  # That saves the report.

    paths = {
        link(page(x), "&lt;train&gt;")
        for x in ("/", "/jobs", f"/environments/1/entries/{ids(32)[0]}")
    }
    job = page(paths.pop())
    assert (paths, listed(job), "it is new" in job) == (set(), ids(32), True)
    assert re.search("Time saved (90 s|1.5 min)", text_of(page("/")))
    assert "&lt;train&gt;" not in page("/jobs?name=serve")


@pytest.mark.parametrize(("text", "size"), [("1M", 10**6), ("1Mi", 2**20), ("1,048,576", 2**20)])
def test_a_limit_may_be_typed_as_it_is_printed(text, size):
    assert units.size(text) == size


def test_ratios_have_no_exponent_where_they_need_none():
    assert list(map(units.format_ratio, (997.41, 1000.2, 2.345))) == ["997", "1,000", "2.35"]
