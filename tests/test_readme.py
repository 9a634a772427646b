import re
from pathlib import Path

import pytest
from runs import call

import pentagym as pg

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def adder(messages):
    if messages[-1].role == "tool":
        return messages[-1].content
    a, b = map(int, re.findall(r"\d+", messages[-1].content))
    return call("add", a=a, b=b)


def test_the_example_passes_check_and_can_be_solved(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (file := tmp_path / "env.py").write_text(code)
    assert pg.check(file).passed
    summary = pg.evaluate(file, pg.ScriptedModel(adder), out=tmp_path / "run")
    assert (summary.rollouts, summary.mean_reward) == (40, 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
