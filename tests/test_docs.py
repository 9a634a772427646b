"""The manual is tested: its Python is run, its commands are parsed, and its links are followed."""

import ast
import asyncio
import gzip
import importlib
import inspect
import json
import re
import runpy
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import typer
from harbor_tasks import write_files
from logged_agent import CHAT, lines, said
from stored_runs import call, run_one
from tiny_models import folder_of
from typer.testing import CliRunner

import pentagym as pg
from pentagym.cli import _with_ray_address, app
from pentagym.core.version import __version__

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
CLI = typer.main.get_command(app)
FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

# Blocks that need another framework, by a name that they import: what makes the same calls in
# `make compat`. Every other Python block is run here.
ELSEWHERE = {
    ("docs/openenv.md", "GenericEnvClient"): "compat/openenv_peer/runner.py",
    ("docs/guides/mixing-frameworks.md", "Bridge"): "examples/trainers/with_trl.py",
    ("docs/trainers.md", "Bridge"): "examples/trainers/with_trl.py",
    ("docs/trainers.md", "SingleTurn"): "examples/trainers/with_old_unsloth.py",
}

# What the pages under docs/ quote of other programs' flags.
OTHER_FLAGS = {
    "benchmarks.md": None,  # the benchmarks' own
    "devices.md": {"--multi_gpu", "--use_fsdp", "--mixed_precision", "--quiet"},
    "gpu.md": {"--minutes", "--parts", "--tiny"},
    "importing.md": {"--sanitize"},
    "inference-servers.md": {
        *("--enable-lora", "--max-lora-rank", "--max-loras", "--max-device-loras"),
        "--logprobs-mode",
    },
    "verifiers.md": {"--no-push", "--env"},
}


def blocks_of(page, *languages):
    found = FENCE.findall(PAGES[page])
    return [textwrap.dedent(code) for _, language, code in found if language in languages]


def imports(code):
    nodes = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom))
    return [(node.module, alias.name) for node in nodes for alias in node.names]


def runs_here(page):
    return [
        code
        for code in blocks_of(page, "python")
        if not any((page, name) in ELSEWHERE for _, name in imports(code))
    ]


class Reader:
    """Types in a page's blocks in order. Each sees the names of those before it, and `pg`."""

    def __init__(self, page):
        self.left = runs_here(page)
        self.names = {"pg": pg, "__name__": "page"}

    def run(self, replace=None, **given):
        """Runs the next block, with `replace` for its placeholders, and returns the names."""
        code = self.left.pop(0)
        for old, new in (replace or {}).items():
            assert old in code
            code = code.replace(old, new)
        # From a file, since an environment finds its folder and its source through that.
        self.file = Path(f"block_{len(self.left)}.py").resolve()
        self.file.write_text(code)
        self.names |= given | {"__file__": str(self.file)}
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        result = eval(compile(code, self.file, "exec", flags), self.names)
        if inspect.iscoroutine(result):
            asyncio.run(result)
        return self.names


def run_all(page):
    while page.left:
        page.run()


WALKS = {}


def walk(name):
    """Gives a page's blocks what they need, and checks that they do what the page says."""
    return lambda function: WALKS.setdefault(name, function)


def reward_of(env, script, **options):
    summary = pg.evaluate(env, pg.ScriptedModel(script), **options)
    assert not summary.failed, summary.failures
    return summary.mean_reward


def adder(messages):
    if messages[-1].role == "tool":
        return messages[-1].content
    a, b = map(int, re.findall(r"\d+", messages[-1].content))
    return call("add", a=a, b=b)


def save_run(out, reply):
    tasks = [{"prompt": f"Say yes, {n}.", "answer": "yes"} for n in range(8)]
    reward_of(pg.Environment(tasks, reward=pg.reward.exact_match), [reply], out=out)


@walk("README.md")
def readme(page):
    page.run()
    assert pg.check(page.file).passed
    assert (ROOT / "examples/first.py").read_text() in PAGES["README.md"]
    reader = pg.ScriptedModel(lambda m: re.search(r"rder (\d+)", m[0].content)[1])
    summary = pg.evaluate(page.file, reader)
    assert (summary.rollouts, summary.mean_reward) == (40, 1)


@walk("docs/agents.md")
def agents(page):
    agent = (ROOT / "examples/agents/plain_agent.py").read_text()
    Path("agent.py").write_text(agent.replace("sys.argv[1]", '"chat"'))
    assert reward_of(page.run()["env"], ["41", "42"]) == 1
    assert run_one(["Hello."], page.run()["harness"]).reply == "Hello."


@walk("docs/algorithms.md")
def algorithms(page):
    """tests/trainer/test_learner.py also trains with this block."""
    group = [run_one(["Hi"], reward=lambda _, value=value: value) for value in (0, 5)]
    assert page.run()["beats"](group) == [-0.5, 0.5]


@walk("docs/check.md")
def check(page):
    def cancel(order: int) -> str:
        """Cancel an order."""
        return "Cancelled."

    tasks = [
        {"prompt": f"Cancel {n}.", "order": n, "answer": [call("cancel", order=n)]}
        for n in range(4)
    ]
    names = page.run(tasks=tasks, harness=pg.ToolLoop([cancel]), reward=pg.reward.tool_calls_match)
    report = pg.check(names["env"])
    assert report.passed and max(report.scores.values()) == 1


@walk("docs/compare.md")
def compare(page):
    save_run("runs/large", "yes")
    save_run("runs/small", "no")
    assert page.run()["found"].verdict.decision == "do not switch"
    assert Path("report.html").exists()


@walk("docs/environments.md")
def environments(page):
    customer = pg.ScriptedModel(lambda m: "[END]" if "Friday" in m[-1].content else "It is 417.")
    names = page.run({'"MODEL"': "customer"}, customer=customer)
    rollout = run_one(["Which order?", "On Friday."], names["harness"], task=names["tasks"][0])
    said = [message.content for message in rollout.messages[2:]]
    assert said == ["Which order?", "It is 417.", "On Friday."]


@walk("docs/harbor.md")
def harbor(page):
    files = {  # with no Dockerfile, so that it needs no engine
        "task.toml": "",
        "instruction.md": "Write 1 in the file mark.",
        "environment/mark": "0",
        "tests/test.sh": "#!/bin/sh\ncp /app/mark /logs/verifier/reward.txt\n",
    }
    write_files(Path("tasks/one"), files)
    assert reward_of(page.run()["env"], ["echo 1 > mark"]) == 1


@walk("docs/harness.md")
def harness(page):
    assert run_one(adder, page.run()["harness"], task="2 and 3").reply == "5"
    run_all(page)  # these assert their own results


@walk("docs/importing.md")
def importing(page):
    for day in ("monday", "tuesday"):
        chat = [said("user", f"Is it {day}?"), CHAT[-1]]
        text = lines([{"messages": chat}])
        Path(f"{day}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    assert page.run()["result"].conversations == 2


@walk("docs/mixtures.md")
def mixtures(page):
    assert reward_of(page.run()["env"], ["hi"], split="train", limit=2) == 0.75


@walk("docs/results.md")
def results(page):
    save_run("runs/first", "no")
    summary = page.run()["summary"]
    assert (summary.old_mean_reward, summary.mean_reward) == (0, 1)
    assert page.run()["result"].rows == 8


@walk("docs/rewards.md")
def rewards(page):
    env = page.run()["env"]
    assert (reward_of(env, ["\\boxed{391}"]), reward_of(env, ["391"])) == (1, 0)
    assert page.run()["reward"].uses_model


@walk("docs/sandbox.md")
def sandbox(page):
    fix = call("edit_file", path="solution.py", old="x + 2", new="x * 2")
    assert reward_of(page.run()["env"], [fix, "Fixed."]) == 1
    loop, task = pg.ToolLoop(page.run()["Project"]), {"prompt": "Run it.", "code": "print(6 * 7)"}
    rollout = run_one([call("shell", command="python3 main.py"), "Done."], loop, task=task)
    assert "42" in rollout.messages[2].content
    assert page.run()["content"] == b"hello\n"


@walk("docs/tasks.md")
def tasks(page):
    """The Hub's data set is not iterated, and so not fetched."""
    Path("banking.csv").write_text("text,category\nWhere is my card?,card_arrival\n")
    names = page.run()
    assert [task.answer for task in names["intents"]] == ["card_arrival"]
    assert len([*names["train"], *names["held_out"]]) == 1000


def follow(name, **smaller):
    """Runs a guide's commands on a tiny model, with `smaller` flags added by command."""
    shown, config = {}, Path(shutil.copytree(folder_of("llama"), "tiny"), "config.json")
    # At a token a byte, tool schemas need a longer context.
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2048})
    )
    for script in blocks_of(name, "bash"):
        for file in re.findall(r"^python (\w+\.py)$", script, re.MULTILINE):
            runpy.run_path(file, run_name="__main__")
        script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
        for words in commands_in(script):
            if words[0] not in ("view", "gateway"):  # which listen until they are stopped
                done = CliRunner().invoke(app, [*words, *smaller.get(words[0], "").split()])
                assert done.exit_code == 0, done.output
                shown[words[0]] = done.stdout
    return shown


@walk("docs/guides/install.md")
def install_guide(page):
    shown = follow("docs/guides/install.md")
    assert "Passed." in shown["check"]
    assert f"pentagym-{__version__}-py3-none-any.whl" in PAGES["docs/guides/install.md"]


@walk("docs/guides/first-environment.md")
def first_environment_guide(page):
    page.run()
    code = page.file.read_text()
    lax = "rollout.task.answer in rollout.reply"
    Path("lax.py").write_text(code.replace("rollout.reply.strip() == rollout.task.answer", lax))
    assert not pg.check("lax.py").passed
    Path("env.py").write_text(code)
    brief = "--max-tokens 2"
    short = f"{brief} --steps 1 --entropy 0.01"  # a random model has no other signal
    shown = follow("docs/guides/first-environment.md", eval=brief, train=short)
    assert shown["train"].endswith(f"env.py {brief} --model runs/trained/model --temperature 0\n")
    assert [rollout.reward for rollout in pg.read_rollouts("runs/expert")] == [1] * 48
    assert Path("runs/trained/model").is_dir()


@walk("docs/guides/existing-agent.md")
def existing_agent_guide(page):
    for file in ("agent.py", "env.py"):
        Path(file).write_text(page.left.pop(0))
    assert reward_of("env.py", [call("order_status", order=7), "Billing."], limit=1) == 1
    few = "--steps 1 --tasks-per-step 1 --samples 2 --eval-limit 1 --max-tokens 2 --entropy 0.01"
    follow("docs/guides/existing-agent.md", eval="--limit 1 --max-tokens 2", train=few)
    assert [rollout.reward for rollout in pg.read_rollouts("runs/agent")] == [0] * 4


@walk("docs/guides/langfuse.md")
def langfuse_guide(page):
    Path("make_logs.py").write_text(page.left.pop())
    small = "--sft-steps 1 --steps 1 --max-tokens 2 --eval-limit 2"
    shown = follow("docs/guides/langfuse.md", distill=small)
    assert re.search(r"Format +Langfuse\nConversations +120\n", shown["import"])
    assert "Can I switch" in Path("runs/small/report.html").read_text()


@pytest.mark.parametrize("name", sorted({*filter(runs_here, PAGES), *WALKS}))
def test_python_blocks_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = Reader(name)
    WALKS.get(name, run_all)(page)
    assert not page.left, "Run this page's new block in its walk."


@pytest.mark.parametrize(("page", "name"), ELSEWHERE)
def test_blocks_for_other_frameworks_match_a_file_that_is_run(page, name):
    (code,) = [c for c in blocks_of(page, "python") if name in dict(imports(c)).values()]
    twin = ROOT / ELSEWHERE[page, name]
    assert set(imports(code)) <= set(imports(twin.read_text()))
    assert any(twin.name in test.read_text() for test in ROOT.glob("compat/test_*.py"))
    for module, imported in imports(code):
        if module.startswith("pentagym"):
            ours = importlib.import_module(module)
            assert imported in ours.__all__
            used = re.findall(r"\bgym\.(\w+)", code)
            assert used and all(hasattr(getattr(ours, imported), member) for member in used)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_under_another_label(page):
    found = FENCE.findall(PAGES[page])
    assert 2 * len(found) == len(re.findall(r"^ *(?:```|~~~)", PAGES[page], re.MULTILINE))
    for _, language, code in found:
        assert language in ("python", "bash", "sh", "toml", "json", "yaml", "text", "")
        if language in ("text", ""):
            assert not re.search(r"^ *(pentagym |import |from \S+ import )", code, re.MULTILINE)


def commands_in(script):
    """The words after `pentagym` in each command, also behind variables or a launcher's -m."""
    for line in script.replace("\\\n", " ").splitlines():
        found = re.finditer(r"(?:^\s*(?:\w+=\S*\s+)*|[;&|(]\s*| -m )(?:\S*/)?pentagym\s", line)
        for command in found:
            words = shlex.shlex(line[command.end() :], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            taken = []
            for word in words:
                if set(word) <= set(words.punctuation_chars):
                    break
                taken.append(word)
            yield taken


def parse(words):
    """As the real command would, without running it."""
    root = typer.Context(CLI)
    name, command, rest = CLI.resolve_command(root, _with_ray_address(words))
    command.make_context(name, rest, parent=root)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "")  # which parsing --unsafe-host sets


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_of(p, "bash", "sh")])
def test_commands_parse(page, shell):
    for script in blocks_of(page, "bash", "sh"):
        for words in commands_in(script):
            try:
                parse(words)
            except typer.TyperException as error:
                pytest.fail(f"pentagym {shlex.join(words)}: {error.format_message()}")


@pytest.mark.parametrize(
    "script",
    [
        "pentagym evaluate env.py --model M",
        "A=1 pentagym eval env.py \\\n  --model M --price-in 1  # a comment",
        "cd x && pentagym serve env.py --protocol grpc &",
        "accelerate launch -m pentagym train env.py --model M --steps many",
        "pentagym train env.py",
    ],
)
def test_a_wrong_command_would_be_caught(script, shell):
    (words,) = commands_in(script)
    with pytest.raises(typer.TyperException):
        parse(words)


def test_the_settings_file_is_one_that_its_commands_take(shell):
    (settings,) = blocks_of("docs/commands.md", "toml")
    Path("run.toml").write_text(settings)
    for command in ("train", "eval"):
        parse([command, "--config", "run.toml"])


@pytest.mark.parametrize("page", [p for p in PAGES if p.count("/") < 2])
def test_flags_in_prose_exist(page):
    others = OTHER_FLAGS.get(Path(page).name, set())
    commands = [CLI.get_command(None, name) for name in CLI.commands]
    ours = {flag for command in commands for param in command.params for flag in param.opts}
    quoted = set(re.findall(r"`(--[\w-]+)", FENCE.sub("", PAGES[page])))
    assert others is None or sorted(quoted - ours - others) == []


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", PAGES[page]))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target.read_text())


def test_the_readme_links_to_every_topic():
    linked = {target for target, _ in links("README.md")}
    assert not {path.resolve() for path in ROOT.glob("docs/*.md")} - linked


def test_the_python_reference_lists_each_public_name():
    top, _, rest = PAGES["docs/python.md"].partition("### The five stage packages")
    cells = re.findall(r"^\| (`.*?) \|", top, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)", " ".join(cells))) == sorted(pg.__all__)
    rows = dict(re.findall(r"^\| `(pentagym\.[\w.]+)` \| (.*?) \|", rest, re.MULTILINE))
    assert len(rows) == 8
    for module, cell in rows.items():
        listed = set(re.findall(r"(?:^|[,;] )`(\w+)", cell))
        assert listed == set(importlib.import_module(module).__all__)
