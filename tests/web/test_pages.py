"""The pages in real Chromium."""

from urllib.parse import urlencode

import pytest

from stocktake.inventory.kinds import KINDS
from tests.web.visiting import HOSTILE

SHOWN = HOSTILE.replace("\u202e", "\\u202e")


@pytest.fixture
def visit(site, hostile, browser):
    """Sign in by the link. The test fails on a console error, or a request to anywhere else."""
    faults, pages = [], []

    def signed_in(token, **options):
        pages.append(page := browser.new_page(**options))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
        page.goto(f"{site.url}/sign-in?token={token}")
        assert page.url == f"{site.url}/" and page.evaluate("document.cookie") == ""
        return page

    yield signed_in
    for page in pages:
        page.close()
    assert faults == []


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_hostile_text_stays_text_and_fits_the_screen(site, hostile, visit, width, scheme):
    token = site.token(hostile)
    page = visit(token, viewport={"width": width, "height": 800}, color_scheme=scheme)
    asset = site.api("/registry", token)["items"][0]["asset_id"]
    paths = [
        *("/", "/assets", "/changes", "/registry", "/quarantine", "/assets/evil-1?at=1d"),
        f"/registry/chain?{urlencode({'tenant': hostile, 'asset': asset})}",
        f"/find?{urlencode({'name': '*', 'range': '<2', 'first_seen': 'true'})}",
        *("/find?name=*&show=summary", "/find?name=none&show=missing"),
        *(f"/assets/evil-1?kind={kind}" for kind in KINDS),
        *(f"/find?name=*&kind={kind}" for kind in KINDS),
    ]

    for path in [*paths, "/status"]:
        response = page.goto(site.url + path)
        assert response.status == 200, path
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert page.locator("#h, script, main img").count() == 0, path
        text = page.inner_text("main")
        assert "\u202e" not in text and (path == "/status" or SHOWN in text), path
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert page.get_by_role("link", name="CSV").count() == 1, path
    red = int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0])
    assert (red < 128) == (scheme == "dark")


def test_a_sender_of_no_tenant_stays_text_too(site, hostile, visit):
    page = visit(site.token())

    page.goto(f"{site.url}/quarantine?limit=10000")

    assert page.get_by_role("cell", name=SHOWN, exact=True).count() >= 1
    assert page.locator("#h").count() == 0


def test_from_a_question_to_a_past_state_by_keyboard_alone(site, hostile, visit):
    page = visit(site.token(hostile))

    def tab_to(selector):
        for _ in range(80):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    def enter():
        with page.expect_navigation():
            page.keyboard.press("Enter")

    tab_to("[name=name]")
    page.keyboard.type("*img*")
    enter()
    tab_to("tbody a")
    enter()
    assert page.inner_text("h1") == "evil-1" and f"{SHOWN}2" in page.inner_text("table")
    tab_to("[name=at]")
    page.keyboard.type("1d")
    enter()
    assert f"{SHOWN}1" in page.inner_text("table") and f"{SHOWN}2" not in page.inner_text("table")
    tab_to("[href*='format=csv']")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert "u202e1" in download.value.path().read_text()


def test_the_form_signs_in_and_returns_to_the_page_that_was_asked_for(site, hostile, browser):
    page = browser.new_page()
    page.goto(wanted := f"{site.url}/find?name=a&range=%3C2")

    page.get_by_label("Token").fill(site.token(hostile))
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(wanted)

    page.get_by_role("button", name="Sign out").click()
    page.get_by_role("heading", name="Sign in").wait_for()
    assert page.goto(wanted).status == 401
