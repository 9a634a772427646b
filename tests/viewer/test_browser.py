"""The pages in headless Chromium. One browser serves all of these."""

import hashlib
import json
import shutil
from dataclasses import replace
from urllib.parse import urlencode

import pytest
from made_media import PDF, REMOTE, picture
from viewed_runs import MARKUP, TOKEN, said, step_row, viewing, write

from pentagym.core.messages import Message, ToolCall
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


def log_in(page, reader):
    page.request.get(f"{reader.url}/icon.svg?token={reader.token}")


def visit(page, reader, path):
    reader(path)  # so that it is indexed
    log_in(page, reader)
    page.goto(reader.url + path)


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


@pytest.fixture
def live(tab):
    """A page whose timers the test runs, and that may log failed requests."""
    page = tab.context.browser.new_page()
    page.clock.install()
    yield page
    page.close()


def shows(page, locator, text):
    """Skip the waits between polls until it does."""
    for _ in range(300):
        page.clock.fast_forward(2000)
        if text in " ".join(page.locator(locator).all_inner_texts()):
            return
    raise AssertionError(page.locator("body").inner_text())


def test_viewers_on_two_ports_each_keep_their_login(live, get, root):
    write(root / "run", [said("a")])
    with viewing(root, "another-token") as url:
        live.goto(f"{get.url}/compare?token={TOKEN}&b=small")
        assert live.url == f"{get.url}/compare?b=small"
        assert live.goto(f"{url}/rollouts?run=run&high=1").status == 401
        live.get_by_label("Token").fill("another-token")
        press(live, "Enter")
        expect(live.locator("[data-row]")).to_have_text(["a"])
        assert live.url == f"{url}/rollouts?run=run&high=1"
        assert [live.goto(f"{each}/compare").status for each in (get.url, url)] == [200, 200]


def test_a_live_list_keeps_the_readers_row_and_gains_filters(live, root, own):
    folder = write(root / "run", [said(f"old{n}") for n in range(4)])
    visit(live, own, "/rollouts?run=run&order=newest")
    live.locator("[name=status]").select_option("finished")
    live.get_by_text("old3").focus()
    live.keyboard.press("j")
    call = Turn(None, (), Message("assistant", tool_calls=(ToolCall("c", "refund", "{}"),)))
    write(folder, [said("new", turns=[call])])
    shows(live, "[data-row]", "new")
    expect(live.locator("[name=tool] option")).to_have_text(["Any", "refund"])
    expect(live.locator("[name=status]")).to_have_value("finished")
    write(folder, [said(f"newer{n}") for n in range(60)])
    shows(live, "#connection", "to keep your row on this page")
    press(live, "Enter")
    expect(live.locator("h1")).to_contain_text("old2")
    write(folder, [said("newest")])
    press(live, "j")
    expect(live.locator("h1")).to_contain_text("old1")
    press(live, "k")
    expect(live.locator("h1")).to_contain_text("old2")
    press(live, "u")
    expect(live.get_by_text("old2")).to_be_visible()


def test_a_page_that_is_not_updating_says_why(live, get, root):
    folder = write(root / "run", [said("a")])
    with viewing(root) as url:
        visit(live, get._replace(url=url), "/rollouts?run=run")
        live.locator(".count").select_text()
        shows(live, "#connection", "paused while text is selected")
        live.evaluate("getSelection().empty()")
        (folder / "run.json").unlink()
        shows(live, "#connection", "There is no run 'run'")
        live.context.clear_cookies()
        shows(live, "#connection", "was restarted")
    shows(live, "#connection", "has stopped or cannot be reached")
    live.route("**/rollouts*", lambda route: None)
    shows(live, "#connection", "is not answering")


def test_a_search_for_a_sign_marks_it_in_indented_json(page, root, own):
    result = Message("tool", '{"price":"$5","stock":{"left":2}}', tool_call_id="c")
    write(root / "run", [said("other"), said("priced", tail=(result,))])
    visit(page, own, "/rollouts?run=run")
    page.locator("[name=text]").fill("$")
    press(page, "Enter")
    expect(page.locator("[data-row]")).to_have_text(["priced"])
    page.keyboard.press("j")
    press(page, "Enter")
    assert page.evaluate("[...CSS.highlights.get('sought')].map(String)") == ["$"]
    assert '\n  "stock": {\n    "left": 2' in page.locator(".talk").inner_text()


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
    assert page.goto(f"{own.url}/rollouts?run=run&token={TOKEN}").status == 202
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


def test_images_are_shown_and_a_remote_one_is_not_fetched(page, own, root):
    asked = Message.of("user", "Which?", picture(1, "TIFF"), REMOTE, PDF)
    call = Message("assistant", "", (ToolCall("c", "look", "{}"),))
    shot = Message.of("tool", "Here:", picture(2), tool_call_id="c")
    turns = [Turn(None, (asked,), call), Turn(0, (shot,), Message("assistant", "That."))]
    rollout = said("t", turns=turns)
    rollout.task = replace(rollout.task, prompt=[asked], data={"mask": picture(3)})
    write(root / "a", [rollout])
    write(root / "b", [rollout])
    log_in(page, own)
    for path, widths in [
        ("/rollout?run=a&task=t", [9, 10, 11]),
        ("/task?run=a&task=t", [9, 10]),
        ("/pair?a=a&b=b&task=t", [9, 10, 10]),
    ]:
        own(path)
        page.goto(own.url + path)
        loaded = "all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))"
        assert page.eval_on_selector_all(".picture img", loaded) == widths
        expect(page.locator("main")).to_contain_text(f"[image {REMOTE.url}, not fetched]")


def test_only_raster_images_are_served(own, root):
    folder, markup = write(root / "a", [said("t")]), b"<svg onload='alert(1)'/>"
    for data in (markup, PDF.data):
        name = f"{hashlib.sha256(data).hexdigest()}.png"
        (path := folder / "media" / name[:2] / name).parent.mkdir(parents=True)
        path.write_bytes(data)
        assert "not PNG" in own(f"/image?run=a&name={name}", 404).text
    own("/image?run=a&name=../run.json", 404)
