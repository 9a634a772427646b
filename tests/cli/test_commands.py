"""What holds for every command: help, the meaning of flags, suggestions and the next step."""

import inspect
import json
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import pentagym as pg
from pentagym import cli
from pentagym.cli import console

ROOT = Path(__file__).parents[2]
GROUP = typer.main.get_command(cli.app)
COMMANDS = {name: GROUP.get_command(None, name) for name in GROUP.commands}


def invoke(line):
    return CliRunner().invoke(cli.app, shlex.split(line), prog_name="pentagym")


def parse(line):
    """Raises if the real command would refuse these words."""
    program, name, *words = shlex.split(line)
    assert program == "pentagym"
    return COMMANDS[name].make_context(name, words).params


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_an_example_that_the_command_takes(name):
    text = invoke(f"{name} --help").stdout
    examples = re.findall(rf"^ +(pentagym {name}.*)", text.partition("Example")[2], re.MULTILINE)
    assert examples
    for example in examples:
        parse(example)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_python_types(name):
    assert not re.findall(r"<(?:list\[\w+\]|path|str|int|float)>", invoke(f"{name} --help").stdout)


def test_the_list_of_commands_is_not_cut_short():
    assert "..." not in invoke("--help").stdout.partition("Commands:")[2]


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(dict)
    for name, command in COMMANDS.items():
        for param in command.params:
            assert param.help, (name, param.name)
            if param.param_type_name == "option":
                kinds[param.opts[0]][name] = param.metavar, param.is_flag, param.multiple
    del kinds["--out"]["export"]  # which may be a file
    del kinds["--price"]["compare"], kinds["--price-per-hour"]["compare"]  # one for each run
    del kinds["--base-url"]["train"], kinds["--base-url"]["distill"]  # one for each replica
    assert {flag: by for flag, by in kinds.items() if len(set(by.values())) > 1} == {}


@pytest.mark.parametrize(
    ("name", "function"),
    {
        "check": "check",
        "eval": "evaluate",
        "train": "train",
        "distill": "distill",
        "import": "import_traces",
        "sft": "sft",
        "compare": "compare",
        "rescore": "rescore",
        "export": "export",
    }.items(),
)
def test_a_functions_options_are_its_commands_flags(name, function):
    flags = {param.name: param.default for param in COMMANDS[name].params}
    spelt = {"api_key": "api_key_env", "limits": "max_failures", "names": "name", "prices": "price"}
    for option in inspect.signature(getattr(pg, function)).parameters.values():
        if option.kind is option.KEYWORD_ONLY:
            assert spelt.get(option.name, option.name) in flags
            if option.name not in spelt:
                assert (option.default or None) == (flags[option.name] or None), option.name


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = pg.ScriptedModel(lambda messages: "4")
    for name in ("first", "second"):
        pg.evaluate("calculator", model, limit=3, out=f"my runs/{name}")
    return tmp_path


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("evl", "'eval'"),
        ("eval calculator --modle m", "--model"),
        ("eval calculater --model m", "mean calculator?"),
        ("eval harbour:tasks --model m", "mean harbor?"),
        ("eval calculator --model m --api antropic", "mean anthropic?"),
        ("eval calculator --model m --harness OpenCode", "mean opencode?"),
        ("eval calculator --model m --split evl", "mean eval?"),
        ("eval calculator --model m --tasks t.csv --column promt=Ask", "mean prompt?"),
        ("serve calculator --protocol nemogym", "mean nemo-gym?"),
        ("export run --format parqet", "mean parquet?"),
        ("export 'my runs/frist' --format csv", "mean first?"),
        ("compare 'my runs/first' 'my runs/frist'", "mean first?"),
        ("rescore 'my runs/frist' --env calculator", "mean first?"),
        ("sft 'my runs/frist' --model m", "mean first?"),
        ("view 'my runs/frist'", "mean first?"),
        ("export 'my runs/frist' --format model", "mean first?"),
        ("check 'traces:my runs/frist'", "mean first?"),
        ("import 'my run'", "mean my runs?"),
        ("eval calculator --model 'my runs/frist'", "mean first?"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(here, line, meant):
    result = invoke(line)
    assert result.exit_code == 2 and meant in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("new stock --out 'my env'", "check 'my env/stock_env.py'"),
        ("new stock --out ./-x", "check ./-x/stock_env.py"),
        ("list calculator", "check calculator"),
        ("list no-such-word", "list"),
        (
            "check calculator --probes 2",
            f"eval calculator --model {console.SMALL_MODEL} --limit 20",
        ),
        ("check stroop --probes 2", f"eval stroop --model {console.SMALL_VISION_MODEL} --limit 20"),
        ("rescore 'my runs/first' --env calculator --out 'a b'", "view 'a b'"),
        ("compare 'my runs/first' 'my runs/second'", "view 'my runs'"),
        ("export 'my runs/first' --format csv", "view 'my runs/first'"),
        ("import logs.jsonl --out 'a b'", f"distill 'a b' --model {console.SMALL_MODEL}"),
        ("compat", "serve calculator --protocol nemo-gym"),
    ],
)
def test_a_command_ends_with_the_next_one(here, line, expected):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (here / "logs.jsonl").write_text(json.dumps({"messages": messages}))
    result = invoke(line)
    assert result.stdout.splitlines()[-1] == f"Next: pentagym {expected}", result.output
    parse(f"pentagym {expected}")


def test_the_next_command_keeps_the_environment_but_no_secret():
    words = console.environment("my env.py", ["size=a b", "api_key=hunter2"], "opencode", True)
    line = console.command("eval", *words, *console.tasks(Path("t.csv"), ["id=N"]), "--model", "m")
    assert line == (
        "pentagym eval 'my env.py' --arg 'size=a b' --arg 'api_key=[redacted]' --harness opencode "
        "--unsafe-host --tasks t.csv --column id=N --model m"
    )


def test_the_reference_names_every_command_and_variable():
    page = (ROOT / "docs/commands.md").read_text()
    commands, _, rest = page.partition("\n## ")
    assert re.findall(r"^\| `([a-z]+)", commands, re.MULTILINE) == list(COMMANDS)
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    read = set(re.findall(r"""environ\.get\("(PENTAGYM_\w+)""", source))
    assert read and read <= set(re.findall(r"PENTAGYM_\w+", rest))
