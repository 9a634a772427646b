"""The pages in headless Chromium. One browser serves all of these."""

import json
import shutil
from urllib.parse import urlencode

import pytest
from viewed_runs import MARKUP, said, step_row, write

from pentagym.core.messages import Message
from pentagym.core.rollout import Turn
from pentagym.viewer import queries

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

CHROMIUM = shutil.which("chromium")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--metrics-recording-only",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs the chromium package")


# Not for the session: Playwright keeps an event loop running in this thread while it is open.
@pytest.fixture(scope="module")
def tab():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def page(tab):
    """No test may leave an error in the console, or ask anything of another address."""
    errors, asked = [], []
    listeners = {"pageerror": errors.append, "console": errors.append, "request": asked.append}
    listeners = {event: lambda item, keep=keep: keep(item) for event, keep in listeners.items()}
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_default_timeout(120_000)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.goto("about:blank")
    assert not errors
    assert all(request.url.startswith("http://127.0.0.1:") for request in asked)


def visit(page, reader, path):
    reader(path)  # so that it is indexed
    page.goto(reader.url + path)


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def test_markup_is_only_ever_text(page, get):
    task = urlencode({"task": MARKUP, "run": "odd"})
    sought = urlencode({"text": MARKUP, "tool": MARKUP, "run": "odd"})
    paths = ["/run?run=odd", "/failures?run=odd", "/tasks?run=odd", f"/rollouts?{sought}"]
    for path in [*paths, f"/task?{task}", f"/rollout?{task}", "/"]:
        visit(page, get, path)
        assert MARKUP in page.locator("main").text_content(), path
        assert page.evaluate("[window.ran, document.querySelector('main :is(img, script)')]") == [
            None,
            None,
        ]


def test_a_run_folders_report_runs_no_script(tab, root, own):
    (write(root / "run", []) / "report.html").write_text(
        "<p>kept<script>document.write(1)</script>"
    )
    visit(tab, own, "/report?run=run")
    assert tab.locator("body").inner_text() == "kept"


def test_from_the_runs_to_a_token_by_keyboard_alone(page, get):
    get("/run?run=trained")
    visit(page, get, "/")
    for _ in range(get("/").rows.index("trained") + 1):
        page.keyboard.press("j")
    press(page, "Enter")
    page.locator("#curve-reward").focus()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("output").first).to_have_text("step 2 0.5")
    press(page, "Enter")
    page.keyboard.press("/")
    page.keyboard.type("hello")
    press(page, "Enter")
    assert page.url == f"{get.url}/rollouts?run=trained&text=hello&phase=train&step=2"
    page.keyboard.press("j")
    press(page, "Enter")
    press(page, "j")
    expect(page.locator("h1")).to_have_text("Task mixed sample 1 · step 2")
    assert page.evaluate("[...CSS.highlights.get('sought')].map(String)") == ["Hello"]
    press(page, "t")
    page.locator(".stream").press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(page.locator("output")).to_have_text('"l": id 75, logprob -2.5, chance 8%')
    press(page, "g")
    expect(page.locator(".column")).to_have_count(4)


def test_curves_update_and_keep_the_readers_place(page, root, own):
    folder = write(root / "run", [], "train", {"steps": 9}, [step_row(1)])
    visit(page, own, "/run?run=run")
    page.locator("#measures summary").click()
    page.locator("#curve-entropy").press("ArrowLeft")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(step_row(2) | {"warning": "Look at this."}) + "\n")
    expect(page.locator("#curve-reward circle:not(.cursor)")).to_have_count(2)
    expect(page.get_by_text("Step 2: Look at this.")).to_be_visible()
    expect(page.locator("#curve-kl")).to_be_visible()
    expect(page.locator("#curve-entropy")).to_be_focused()
    expect(page.locator("figure:has(#curve-entropy) output")).to_have_text("step 1 1")
    page.goto("about:blank")


def test_going_back_shows_the_filters_of_that_page(page, get):
    visit(page, get, "/rollouts?run=small&text=total")
    page.locator("[name=text]").fill("adder")
    press(page, "Enter")
    expect(page.locator("[data-row]")).to_have_count(4)
    page.go_back()
    expect(page.locator("[data-row]")).to_have_count(12)
    expect(page.locator("[name=text]")).to_have_value("total")


def test_a_long_prompt_is_folded_unless_it_holds_what_was_sought(page, root, own):
    examples = [Message("user", "filler\n" * 99 + "needle"), Message("assistant", "Seen.")] * 3
    turn = Turn(None, (*examples, Message("user", "The question")), Message("assistant", "Yes"))
    write(root / "run", [said("t", turns=[turn])])
    visit(page, own, "/task?run=run&task=t")
    shown = page.locator("main").inner_text()
    assert "6 earlier messages" in shown and "The question" in shown and "filler" not in shown
    visit(page, own, "/rollouts?run=run&text=needle")
    page.keyboard.press("j")
    press(page, "Enter")
    expect(page.get_by_text("needle").first).to_be_visible()


def test_nothing_is_out_of_sight_in_a_narrow_window(page, get):
    size, beyond = page.viewport_size, "e => e.scrollWidth - e.clientWidth"
    page.set_viewport_size({"width": 390, "height": 800})
    for path in ["/", "/rollouts?run=odd", "/tasks?run=small", "/compare?a=large&b=small"]:
        visit(page, get, path)
        assert [page.locator(part).evaluate(beyond) for part in ("html", ".wide")] == [0, 0], path
    page.set_viewport_size(size)


def test_indexing_gives_way_to_the_page(page, root, own, monkeypatch):
    monkeypatch.setattr(queries, "INDEXING_SECONDS", 0)
    write(root / "run", [said(name) for name in "abc"])
    assert page.goto(f"{own.url}/rollouts?run=run").status == 202
    expect(page.locator("[data-row]")).to_have_count(3)
    page.goto("about:blank")


def test_light_and_dark(page, get):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour[4:].split(",")[0]) < 128

    visit(page, get, "/compare")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Theme").click()
    page.reload()
    assert not is_dark()
