"""`pentagym sft`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import pentagym as pg
from pentagym.cli import console, options
from pentagym.cli.console import show, table, working
from pentagym.core import defaults

if TYPE_CHECKING:
    from pentagym.trainer import SftResult

_LR_HELP = (
    f"Learning rate. [default: {defaults.SFT_LORA_LR:g}, or {defaults.SFT_FULL_LR:g} with --full]"
)
_STEPS_HELP = (
    f"Updates. [default: {defaults.SFT_PASSES} passes, or {defaults.SFT_STEPS} steps if more, "
    "unless the validation loss rises]"
)

BatchSize = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Conversations behind a supervised update. "
        f"[default: about {defaults.SFT_BATCH_TOKENS} tokens]",
    ),
]
CallType = Annotated[
    str | None, Option(metavar="NAME", help="Only this call type, as `import` names it.")
]


def sft_command(
    run: Annotated[Path, Argument(metavar="RUN", help="Imported logs, or a teacher's eval run.")],
    model: options.Model,
    out: options.Out = None,
    steps: Annotated[int | None, Option(metavar="N", help=_STEPS_HELP)] = None,
    batch_size: BatchSize = None,
    lr: Annotated[float | None, Option(metavar="RATE", help=_LR_HELP)] = None,
    lora_rank: options.LoraRank = defaults.LORA_RANK,
    full: options.Full = False,
    seed: options.Seed = 0,
    eval_limit: options.EvalLimit = None,
    min_reward: options.MinReward = None,
    max_logged_turns: options.MaxLoggedTurns = None,
    drop_errors: options.DropErrors = False,
    call_type: CallType = None,
    as_json: options.Json = False,
) -> None:
    """Fine-tune a model on a run's conversations.

    \b
    Example:
      pentagym sft runs/logs --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    with working(as_json):
        result = pg.sft(
            run,
            model,
            out=out,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            lora_rank=lora_rank,
            full=full,
            seed=seed,
            eval_limit=eval_limit,
            min_reward=min_reward,
            max_logged_turns=max_logged_turns,
            drop_errors=drop_errors,
            call_type=call_type,
        )
    filters = {
        "min_reward": min_reward,
        "max_logged_turns": max_logged_turns,
        "drop_errors": drop_errors or None,
        "call_type": call_type,
    }
    show(result, _text(result), as_json, then=_then(run, result, filters))


def _then(run: Path, result: "SftResult", filters: Mapping[str, object]) -> str:
    from pentagym.runs.index import read_run

    source = read_run(run.expanduser())
    if source.kind != "logs" or not source.results.get("tool_calls"):
        # An eval run has a better reward than agreement, and prose needs a judge.
        return console.command("gateway", "--model", result.model)
    # Without the same filters, RL would reward the turns that fine-tuning left out.
    same = [f"--arg={name}={value}" for name, value in filters.items() if value is not None]
    return console.command("train", f"traces:{run}", "--model", result.model, *same)


def _text(result: "SftResult") -> str:
    loss = "not measured: the validation side has no turn to measure it on"
    if result.loss_before is not None:
        loss = f"{result.loss_before:.3f} before, {result.loss_after:.3f} after"
    return table({"Held-out loss": loss, "Model": result.model})
