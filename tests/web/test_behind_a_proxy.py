"""Chromium, signed in, through nginx with TLS and a path prefix, on PostgreSQL."""

import os
from types import SimpleNamespace

import pytest

import convcache
from convcache import Environment, Measurement, Problem
from support.processes import Server, new_token
from support.proxies import nginx
from support.samples import conv

MIOPEN = Environment("gfx942130", "miopen", "3_6_0")
UNRELATED = Environment("gfx942130", "miopen", "3_7_0")
DRIVER = "MIOpenDriver conv -n 2 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1 2>&1"


def runs(workspace=2**20 + 1):
    return [
        Measurement(name="Winograd", seconds=1e-3, workspace=workspace),
        Measurement(name="Direct", seconds=2e-3, workspace=0),
        Measurement(name="Gemm", seconds=3e-3, workspace=2**30),
        Measurement(name="Fft", seconds=4e-3),
    ]


@pytest.fixture(scope="module")
def proxied(postgres):
    url = postgres.new_database()
    admin = new_token(url, "admin")
    with Server(url, "--auth", "token") as server, nginx(server.http, "/tools/cache") as root:
        with convcache.connect(server.address, token=admin, strict=True) as cache:
            cache.record_many(MIOPEN, [(conv(n), runs()) for n in range(1, 161)])
            cache.record(MIOPEN, Problem.opaque("fusion " * 20), [Measurement(native=b"x")])
            cache.freeze("last-week")
            cache.record(UNRELATED, conv(999), runs())
            cache.pin(MIOPEN, conv(1), "Winograd")
            cache.block(MIOPEN, "Gemm")
            cache.record(MIOPEN, conv(2), runs(2**21))
            cache.record(MIOPEN, conv(4), [Measurement(name="Winograd", seconds=1.5e-3)])
            cache.forget(MIOPEN, [conv(3)])
        yield SimpleNamespace(root=root, url=url, server=server, reader=new_token(url, "read"))


@pytest.fixture(params=[1200, 380])
def page(request, proxied, browser):
    width = request.param
    page = browser.new_page(
        viewport={"width": width, "height": 800},
        http_credentials={"username": "", "password": proxied.reader},
        ignore_https_errors=True,
    )
    page.set_default_timeout(20_000)
    seen, complaints = [], []
    page.on("response", lambda response: seen.append(response.url))
    page.on("console", lambda message: complaints.append(message.text))

    def shows(text):
        page.locator("main").get_by_text(text).locator("visible=true").first.wait_for()
        page.wait_for_load_state()  # The text can be there before the stylesheet.
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            name = "".join(filter(str.isalnum, text))[:30]
            page.screenshot(path=f"{folder}/{width}-{name}.png", full_page=True)
        return True

    page.shows = shows
    page.goto(f"{proxied.root}/")
    yield page
    page.close()
    assert complaints == []
    assert [url for url in seen if not url.startswith(f"{proxied.root}/")] == []


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def test_finding_a_layer_and_its_exact_workspace(page):
    for text in (
        conv(2).fingerprint.hex()[:12],
        "64-56-56-3x3-64-56-56-2-1x1-1x1-1x1-0-NCHW-FP32-F",
        DRIVER,
    ):
        page.get_by_label("Find a problem").fill(text)
        with page.expect_navigation():
            page.get_by_role("button", name="Find").click()
        assert page.shows("2 entries")
    page.locator("td.lead a").last.click()
    page.get_by_label("Try a limit").fill("1MiB")
    page.get_by_role("button", name="Show").click()
    assert page.shows("Under a limit of 1 MiB")
    assert page.shows("1 MiB (1,048,577 bytes)")
    labels = page.locator(".plot > text").all()
    boxes = [label.bounding_box() for label in labels]
    assert not any(overlap(a, b) for n, a in enumerate(boxes) for b in boxes[:n])


def overlap(one, other):
    return all(
        one[at] < other[at] + other[size] - 1 and other[at] < one[at] + one[size] - 1
        for at, size in (("x", "width"), ("y", "height"))
    )


def test_paging_filtering_and_going_back(page):
    follow(page, str(MIOPEN))
    follow(page, "Last")
    assert page.shows("Page 4 of 4")
    assert page.locator("#results h2").bounding_box()["y"] < 400
    unnamed = page.locator("td.name", has_text="(unnamed)")
    assert (
        unnamed.evaluate(
            "cell => { const r = new Range(); r.selectNode(cell.firstChild); return r.getClientRects().length }"  # noqa: E501
        )
        == 1
    )
    page.get_by_label("Page number").fill("2")
    page.get_by_role("button", name="Go").click()
    assert page.shows("Page 2 of 4")
    assert page.url.endswith("page=2#results")
    follow(page, "First")
    assert page.shows("Page 1 of 4")

    page.get_by_label("Pinned").check()
    page.get_by_label("Input has sizes").fill("56x56")
    page.get_by_role("button", name="Search").click()
    assert page.shows("1 entry")
    page.goto(page.url.partition("#")[0] + "&page=3")
    assert page.shows("now has only 1 page")
    page.go_back(wait_until="commit")
    assert page.shows("padding=1x1")  # Chromium cannot go back from a page that is not yet active.
    page.go_back(wait_until="commit")
    assert page.shows("160 entries")
    assert not page.get_by_label("Pinned").is_checked()
    assert page.get_by_label("Input has sizes").input_value() == ""


def test_comparing_shows_every_change(page):
    follow(page, "Compare")
    assert page.shows("Pairs that share problems")
    proposed = page.locator(".proposals li").all_inner_texts()
    assert proposed == [f"last-week: {MIOPEN} → default: {MIOPEN}"]
    follow(page, "compare two namespaces")
    page.get_by_role("button", name="Compare").click()
    assert page.shows("5 differences")
    assert page.locator(".facts dd").all_inner_texts() == [
        "The namespace last-week",
        "The namespace default",
    ]
    assert page.locator("td.lead .changed").all_inner_texts()[-2:] == ["only before", "only after"]
    for text in (
        "pin added",
        "workspace 1 MiB (1,048,577 bytes) to 2 MiB",
        "Gemm is blocked only after",
    ):
        assert page.shows(text)

    page.get_by_label("Before").select_option("default")
    page.get_by_role("button", name="Compare").click()
    assert page.shows("Both sides are the same")
    page.go_back(wait_until="commit")
    assert page.shows("5 differences")
    assert page.get_by_label("Before").input_value() == "last-week"


def test_the_first_steps_work_with_a_token(proxied, monkeypatch):
    token = new_token(proxied.url, "write", "team-*")
    steps = proxied.server.get("/", Authorization=f"Bearer {token}")[1].split("<pre>")[1]
    for line in steps.partition("</pre>")[0].splitlines():
        name, value = line.removeprefix("export ").split("=")
        monkeypatch.setenv(name, {"TOKEN": token}.get(value, value.replace("HOST", "127.0.0.1")))
    with convcache.connect(strict=True) as cache:
        assert cache.record(MIOPEN, conv(), [])
        cache_namespace = cache.namespace
    with convcache.connect(token=new_token(proxied.url, "admin")) as admin:
        assert admin.delete_namespace(cache_namespace) == 1


@pytest.mark.parametrize("prefix", ["//other.example/", "/\\other.example", "other.example"])
def test_a_prefix_cannot_point_links_at_another_host(proxied, prefix):
    headers = {"Authorization": f"Bearer {proxied.reader}", "X-Forwarded-Prefix": prefix}
    assert 'href="/other.example/static/style.css"' in proxied.server.get("/", **headers)[1]
