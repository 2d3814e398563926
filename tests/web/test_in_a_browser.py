"""Walks the pages in headless Chromium, as an operator would."""

from contextlib import suppress

from playwright.sync_api import Error


def test_a_walk_through_every_page(site, browser):
    width = 360 if site.url.startswith("sqlite") else 1280
    origin = f"http://{site.server.http}"
    page = browser.new_page(
        viewport={"width": width, "height": 800},
        http_credentials={"username": "", "password": site.reader},
    )
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def shows(text):
        page.locator("main").get_by_text(text).locator("visible=true").first.wait_for()
        page.wait_for_load_state()
        assert page.locator("script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return True

    page.goto(origin)
    assert shows("Time saved")
    page.get_by_role("link", name=str(site.old)).last.click()
    assert shows("62 entries")
    assert page.title().startswith("<script> / cudnn")
    page.get_by_role("link", name="Next").click()
    assert shows("Page 2 of 2")

    page.get_by_role("link", name="Show the opaque ones").click()
    assert shows("1 entry")
    page.locator(".chart").get_by_role("link", name=site.hostile).click()
    assert shows(f"opaque {site.hostile}")
    page.get_by_label("Kind").select_option("")
    page.get_by_label("Algorithm").fill("gemm")
    page.get_by_label("Input has sizes").fill("56x56")
    page.get_by_role("button", name="Search").click()
    page.get_by_role("link", name="forward f16").click()
    assert shows("reported a wrong result")
    served, other = (
        page.locator(f".mark.{x} circle").last.bounding_box() for x in ("served", "other")
    )
    assert (served["x"] > other["x"], served["y"] > other["y"]) == (True, True)

    page.get_by_label("Try a limit").fill("0")
    page.get_by_role("button", name="Show").click()
    assert shows("Under a limit of 0 B")
    assert page.locator(".verdict strong").inner_text() == site.hostile

    page.get_by_role("link", name="Compare").click()
    *_, old, new = (path.rpartition("/")[2] for path in site.environments())
    page.get_by_label("Before").select_option(new)
    page.get_by_label("After").select_option(old)
    page.get_by_role("button", name="Compare").click()
    page.get_by_role("link", name="Swap the sides").click()
    assert shows("2.00")
    assert shows("1 difference")
    page.get_by_role("link", name="2 ms").click()
    assert shows(f"it serves {site.hostile}")

    assert complaints == []
    assert all(url.startswith(f"{origin}/") for url in requests)


def test_without_a_token_the_browser_is_asked_for_one_and_shown_nothing(site, browser):
    page = browser.new_page(http_credentials={"username": "", "password": "cct_wrong"})
    for each in (browser.new_page(), page):
        with each.expect_response("**/") as answered, suppress(Error):
            each.goto(f"http://{site.server.http}/")
        assert answered.value.status == 401
        assert answered.value.headers["www-authenticate"].startswith("Basic ")
    assert "give the token as the password" in page.locator("main").inner_text()
    assert "vision" not in page.content()
