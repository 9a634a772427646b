import inspect
from dataclasses import dataclass

import pytest
import typer
from typer.testing import CliRunner

import pentagym as pg
from pentagym import cli
from pentagym.cli import options
from pentagym.cli.config import WithConfig
from pentagym.core import settings
from pentagym.trainer.algorithms import GRPO, PRESETS
from pentagym.trainer.hyperparameters import describe_rl


@dataclass(frozen=True)
class Longer(settings.RlSettings):
    warm_up: int = settings.setting(3, "N", "Steps of warm-up.", settings.check_count)


def test_one_declaration_gives_a_keyword_a_flag_a_key_and_a_check(tmp_path):
    @settings.takes(*Longer.declared())
    def function(**keywords):
        return Longer.pick(keywords).warm_up

    app = typer.Typer(cls=WithConfig)
    app.command("other")(lambda: None)

    @app.command()
    @options.with_flags(*Longer.declared())
    def run(**flags):
        print(function(**options.keywords(flags)))

    (file := tmp_path / "run.toml").write_text("warm-up = 5")
    lines = ["run"], ["run", "--warm-up=4"], ["run", f"--config={file}"], ["run", "--help"]
    *values, help = (CliRunner().invoke(app, line).stdout.strip() for line in lines)
    assert values == ["3", "4", "5"] and "Steps of warm-up." in help
    assert inspect.signature(function).parameters["warm_up"].default == 3
    with pytest.raises(pg.InputError, match="warm_up must be more than 0"):
        function(warm_up=0)


def test_a_new_hyperparameter_is_recorded_only_when_it_is_given():
    before = describe_rl(settings.RlSettings(), GRPO)
    assert describe_rl(Longer(), GRPO) == before
    assert describe_rl(Longer(warm_up=4), GRPO) == before | {"warm_up": 4}


@pytest.mark.parametrize("name", ["evaluate", "train", "sft", "distill"])
def test_a_mistyped_keyword_is_refused_with_a_suggestion(name):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected .* 'sead'.*mean seed"):
        getattr(pg, name)("absent", "absent", sead=1)


def test_distill_has_every_flag_of_train_and_sft():
    commands = typer.main.get_command(cli.app).commands
    train, sft, distill = (
        {p.opts[0] for p in commands[name].params if p.param_type_name == "option"}
        for name in ("train", "sft", "distill")
    )
    assert train | sft <= distill
    assert {flag for flag in distill if flag.startswith("--sft-")} == {"--sft-steps", "--sft-lr"}


def test_the_help_names_every_algorithm():
    assert tuple(PRESETS) == settings.ALGORITHMS


def test_no_record_shows_a_key():
    for record in (settings.ModelSettings, settings.ServerOptions):
        assert "sk-secret" not in repr(record(api_key="sk-secret"))
