import codecs
import json

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import pentagym as pg
from pentagym import cli
from pentagym.cli.config import WithConfig


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs `train` with this file, and returns what the library was given, or the error."""
    seen = {}

    def record(env, model, **settings):
        seen.update(settings, env=env, model=model)
        raise pg.RunError("recorded")

    monkeypatch.setattr(pg, "train", record)
    monkeypatch.setattr(pg, "load_environment", lambda address, **given: (address, given))

    def run(text, *flags):
        seen.clear()
        (file := tmp_path / "run.toml").write_bytes(text if type(text) is bytes else text.encode())
        result = CliRunner().invoke(cli.app, ["train", "--config", str(file), *flags])
        assert result.exit_code == (1 if seen else 2), result.output
        return dict(seen) or result.stderr

    return run


FILE = """
env = "my env.py"  # größe
model = "--small"
seed = 1
[eval]
limit = 5
[train]
seed = 2
tasks-per-step = 4
max_tokens = 9
lr = 3e-5
overlap = true
full = false
ray = true
base-url = ["http://localhost:1", "http://localhost:2"]
log = "wandb"
arg = { size = 3, hard = true }
"""


def test_a_file_gives_what_the_same_flags_give(train):
    flags = "--model=--small --seed 2 --tasks-per-step 4 --max-tokens 9 --lr 3e-5 --overlap "
    flags += "--ray local --base-url http://localhost:1 --base-url http://localhost:2 --log wandb "
    flags += "--arg size=3 --arg hard=true"
    from_file = train(FILE)
    assert from_file == train("", "my env.py", *flags.split())
    assert (from_file["seed"], from_file["lr"], from_file["ray"]) == (2, 3e-5, True)
    assert train(codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode()) == from_file
    assert "Save it as UTF-8" in train(FILE.encode("utf-16"))


def test_flags_override_the_file(train):
    given = train(FILE, "other.py", "--seed", "7", "--log", "tensorboard")
    assert (given["env"][0], given["seed"], given["log"]) == ("other.py", 7, ["tensorboard"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("stepz = 3", "no setting 'stepz'. Did you mean steps?"),
        ("[trian]\nsteps = 3", "no setting 'trian'. Did you mean train?"),
        ("steps = 2.5", "Invalid value for '--steps'"),
        ("steps = true", "steps takes one number or text"),
        ("steps = [1, 2]", "steps takes one number or text"),
        ('full = "no"', "full takes true or false"),
        ("max-tokens = 1\nmax_tokens = 2", "given twice"),
        ("steps = = 3", "line 3"),
        ("x = " + "[" * 5000, "not valid TOML"),
        ("#" * (1 << 20), "is larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_the_file_is_named(train, line, cause):
    assert cause in train(f'env = "e"\nmodel = "m"\n{line}')


def test_every_command_has_the_option():
    for name in typer.main.get_command(cli.app).commands:
        assert "--config FILE" in CliRunner().invoke(cli.app, [name, "--help"]).stdout


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\x7f")), min_size=1))
def test_any_text_arrives_as_it_was_written(tmp_path_factory, words):
    app, seen = typer.Typer(cls=WithConfig), []
    app.command("other")(lambda: None)

    @app.command()
    def take(words: list[str], first: str = ""):
        seen.extend([first, *words])

    file = tmp_path_factory.getbasetemp() / "words.toml"
    written = [json.dumps(value, ensure_ascii=False) for value in (words[0], words)]
    file.write_text("first = {}\nwords = {}".format(*written), encoding="utf-8")
    assert CliRunner().invoke(app, ["take", "--config", str(file)]).exit_code == 0
    assert seen == [words[0], *words]
