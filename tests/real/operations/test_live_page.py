"""The live page in real Chromium."""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from gateway.lab.processes import child
from tests.support.ports import free_port
from tests.support.upstreams import CHAT

MARKUP = '<img src=x onerror="document.title=1"></code><b>&amp; é#?'
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def mock_urls(tmp_path_factory):
    with child(tmp_path_factory.mktemp("mock") / "out", "mock", "--port", 0) as mock:
        yield mock.server_urls()


@pytest.fixture
def gateway(serve, mock_urls):
    upstreams = {
        "vectors": {"kind": "qdrant", "urls": mock_urls["retrieval"]},
        "llm": {"kind": "openai", "urls": mock_urls["small_generation"]},
        "narrow": {"kind": "openai", "urls": mock_urls["small_generation"], "max_concurrency": 1},
        "gone": {"kind": "http", "urls": f"127.0.0.1:{free_port()}"},
    }
    chat = [
        {"name": "capture", "budget_ms": 100},
        {"name": "retrieval", "upstream": "vectors", "budget_ms": 30_000, "owner": MARKUP},
        {"name": "generation", "upstream": "llm", "budget_ms": 100, "mode": "observe"},
    ]
    tools = [{"name": "search", "upstream": "gone", "budget_ms": 30_000, "breaker": {"open_s": 600}}]
    pipelines = {
        "chat": {"budget_ms": 60_000, "stages": chat, "entry": "gone"},
        "tools": {"budget_ms": 60_000, "stages": tools},
    }
    brief = [
        {"name": name, "upstream": "vectors", "budget_ms": 100, "fallback": "skip" if name == "first" else []}
        for name in ("first", "second")
    ]
    pipelines["brief"] = {"budget_ms": 200, "stages": brief}
    pipelines["queued"] = {
        "budget_ms": 60_000,
        "stages": [{"name": "write", "upstream": "narrow", "budget_ms": 60_000}],
    }
    return serve({"upstreams": upstreams, "pipelines": pipelines})


@pytest.fixture
def page(browser, gateway):
    """Fails the test on any error in the page, and on any request that leaves the admin port."""
    problems, opened = [], browser.new_page()
    opened.on("pageerror", problems.append)
    opened.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    opened.on("request", lambda request: request.url.startswith(gateway.admin_url) or problems.append(request.url))
    opened.goto(gateway.admin_url)
    yield opened
    opened.close()
    assert not problems


def ask(gateway, run, tokens=30):
    with httpx.Client(
        base_url=f"{gateway.url}/chat", headers={"X-Budget-Id": run.encode()}, trust_env=False, timeout=60
    ) as client:
        client.post("/retrieval/collections/docs/points/query", json={}).raise_for_status()
        body = CHAT | {"stream": True, "min_tokens": tokens, "max_tokens": tokens}
        client.post("/generation/v1/chat/completions", json=body).raise_for_status()


def test_it_fills_by_itself_and_names_the_stage_that_eats_its_budget(page, gateway):
    expect(page.locator("#diagnosis")).to_have_text("No calls in the last few minutes.")
    expect(page.locator("#stages")).to_contain_text("Reserved for the application")
    ask(gateway, "first")
    expect(page.locator("#diagnosis")).to_contain_text(
        re.compile(r"generation is the tightest stage, using [\d,]{3,}%")
    )
    expect(page.locator("#tiles")).to_contain_text("Answered on time100%")
    expect(page.locator("#time")).to_contain_text("the application")
    widths = [
        page.locator(f"#stages .fill.{level}").first.evaluate("bar => bar.style.width") for level in ("good", "bad")
    ]
    assert float(widths[0][:-1]) < 27 and widths[1] == "100%"


def test_runs_are_ordered_found_by_id_and_held_while_one_is_open(page, gateway):
    ask(gateway, "slow", tokens=700)
    ask(gateway, "quick", tokens=1)
    names = page.locator("summary code")
    expect(names).to_have_text(["slow", "quick"])
    page.get_by_label("Recent").check()
    expect(names).to_have_text(["quick", "slow"])
    page.get_by_label("Search by id").fill(" low")
    expect(names).to_have_text(["slow"])
    expect(page.locator(".calls")).to_contain_text(re.compile(r"retrieval.*generation.*first token after.*700 tokens"))
    ask(gateway, "lower", tokens=1)
    expect(page.locator("#stages tbody tr").last.locator("td.number").nth(1)).to_have_text("3")
    expect(names).to_have_text(["slow"])
    page.reload()  # the search is in the address
    expect(names).to_have_text(["lower", "slow"])
    page.get_by_label("Search by id").fill("none such")
    expect(page.locator("#runs")).to_contain_text("No recent run has that id")


def test_ids_and_names_stay_text(page, gateway):
    ask(gateway, MARKUP, tokens=1)
    page.get_by_label("Search by id").fill(MARKUP)
    expect(page.locator("summary code")).to_have_text(MARKUP)
    page.reload()
    expect(page.locator(".calls code")).to_have_text(MARKUP)
    expect(page.locator("#stages")).to_contain_text(f"owner {MARKUP}")
    assert page.locator("img").count() == 0 and page.title() == "Latency budgets"


def test_an_open_breaker_in_another_pipeline_and_calls_with_no_run_show(page, gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=60) as client:
        *_, last = (client.get("/tools/search/x") for _ in range(50))
    page.locator("#diagnosis").get_by_role("link", name="tools").click()
    expect(page.get_by_label("Pipeline")).to_have_value("tools")
    expect(page.locator("#upstreams")).to_contain_text("not checked")
    expect(page.locator("#diagnosis")).to_contain_text("search fails 100% of its calls")
    expect(page.locator("#upstreams")).to_contain_text("open for search")
    expect(page.locator("#tiles")).to_contain_text("No runs yet")
    page.goto(f"{gateway.admin_url}/#id={last.headers['x-budget-id']}")
    expect(page.locator(".calls")).to_contain_text(re.compile("a call with no run.*shed"))
    expect(page.get_by_label("Pipeline")).to_have_value("tools")


def test_it_blames_the_application_for_the_time_between_calls(page, gateway):
    for stage in ("first", "second"):
        headers = {"X-Budget-Id": "dawdles"}
        httpx.post(
            f"{gateway.url}/brief/{stage}/collections/docs/points/query", json={}, headers=headers, trust_env=False
        )
        time.sleep(0.5)
    page.get_by_label("Pipeline").select_option("brief")
    expect(page.locator("#diagnosis")).to_contain_text(
        re.compile("The application spends.*0% of runs are answered on time")
    )
    page.get_by_label("Late or not whole").check()
    expect(page.locator("summary")).to_contain_text("late, failed")


def test_slots_and_those_who_wait_for_them_show(page, gateway):
    page.get_by_label("Pipeline").select_option("queued")
    url, body = f"{gateway.url}/queued/write/v1/chat/completions", CHAT | {"stream": True, "min_tokens": 9000}
    with ThreadPoolExecutor() as pool:
        with httpx.stream("POST", url, json=body, trust_env=False, timeout=60):
            pool.submit(httpx.post, url, json=CHAT, headers={"X-Budget-Priority": "low"}, trust_env=False, timeout=60)
            expect(page.locator("#pools")).to_contain_text("narrow1 of 11 low")
        expect(page.locator("#stages")).to_contain_text(re.compile("in the queue.*waited for a slot"))


def test_it_says_when_the_gateway_is_gone(page, gateway):
    expect(page.locator("#state")).to_have_text("Live")
    gateway.process.terminate()
    expect(page.locator("#state")).to_contain_text("does not answer")


# The lowest contrast, by WCAG's formula, between any text and what lies behind it.
CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((part) => (part /= 255) <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  const written = [...document.body.querySelectorAll("*")]
    .filter((element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim()));
  const ratios = written.map((element) => light(getComputedStyle(element).color) / light(behind(element)));
  return [light(behind(document.body)), Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_can_be_read_in_light_and_dark_and_on_a_phone(page, gateway, scheme):
    ask(gateway, "r" * 200)
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 380, "height": 700})
    page.locator("summary").click()
    expect(page.locator(".calls")).to_be_visible()
    background, contrast = page.evaluate(CONTRAST)
    assert contrast >= 4.5 and (background > 0.5) == (scheme == "light")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert page.locator("#stages").evaluate("table => table.scrollWidth <= table.clientWidth")


def test_it_follows_the_plan_and_shows_an_entry_run_a_refused_edit_and_a_store_that_is_gone(page, gateway, tmp_path):
    run_id = httpx.get(f"{gateway.url}/chat/entry/ask", trust_env=False, timeout=60).headers["x-budget-id"]
    page.fill("#search", run_id)
    expect(page.locator("#runs")).to_contain_text("upstream unreachable")
    plan = json.loads((tmp_path / "plan.yaml").read_text())
    (tmp_path / "plan.yaml").write_text(json.dumps(plan | {"store": f"127.0.0.1:{free_port()}"}))
    expect(page.locator("#notices")).to_contain_text("The store is down.")
    (tmp_path / "plan.yaml").write_text(json.dumps(plan | {"<b>": 1}))
    expect(page.locator("#notices")).to_contain_text(re.compile("The edited plan was not applied.*'<b>' is not known"))
