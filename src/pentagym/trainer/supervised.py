"""Fine-tune a model on a run folder's conversations: `pentagym sft`."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.limits import check_count, check_positive
from pentagym.rollout.curation import Curated, Curation
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.progress import say, waiting
from pentagym.rollout.stored import read_run
from pentagym.trainer.demonstrations import Demonstrations
from pentagym.trainer.devices import join_devices

_TEACHERS_TASKS = (
    "Warning: this run is of an environment's held-out tasks. Once trained on, they no longer "
    "measure the model. Make a teacher's run with `eval --split train`."
)


@dataclass(frozen=True)
class SftResult:
    loss_before: float | None
    """Nats for each assistant token of the validation conversations. None if there are none."""
    loss_after: float | None
    conversations: int
    """Those that there were to train on."""
    turns: int
    conversations_left_out: dict[str, int]
    turns_left_out: dict[str, int]
    """Of the conversations that were kept for training, by reason."""
    model: str
    steps: int
    out: str


@dataclass(frozen=True)
class SftSettings:
    steps: int | None = None
    """None is one pass over the conversations, or `SFT_STEPS` if that is more."""
    batch_size: int = defaults.SFT_BATCH_SIZE
    lr: float | None = None
    lora_rank: int = defaults.LORA_RANK
    full: bool = False
    seed: int = 0
    eval_limit: int | None = None

    def __post_init__(self) -> None:
        check_positive(lr=self.lr)
        check_count(**{k: v for k, v in vars(self).items() if k not in ("full", "seed", "lr")})


def sft(
    run: str | Path,
    model: str | Path,
    *,
    out: str | Path | None = None,
    steps: int | None = None,
    batch_size: int = defaults.SFT_BATCH_SIZE,
    lr: float | None = None,
    lora_rank: int = defaults.LORA_RANK,
    full: bool = False,
    seed: int = 0,
    eval_limit: int | None = None,
    min_reward: float | None = None,
    max_logged_turns: int | None = None,
    drop_errors: bool = False,
) -> SftResult:
    """Train a local model to give the assistant turns of imported logs, or of a teacher's run.

    The arguments are those of `pentagym sft`. The same call on the same `out` resumes it, and a
    larger `steps` extends it. Raises InputError for bad input, and RunError if it cannot go on.
    """
    join_devices()
    settings = SftSettings(steps, batch_size, lr, lora_rank, full, seed, eval_limit)
    curated = Curated(run, Curation(min_reward, max_logged_turns, drop_errors))
    if read_run(curated.run)["settings"].get("held_out"):
        say(_TEACHERS_TASKS)
    return fine_tune(curated, model, out, settings)


def fine_tune(
    curated: Curated, model: str | Path, out: str | Path | None, settings: SftSettings
) -> SftResult:
    if not isinstance(model, str | Path):
        raise InputError("Training needs the weights: give a Hugging Face id or a folder.")
    rank = None if settings.full else settings.lora_rank
    lr = settings.lr or (defaults.SFT_FULL_LR if settings.full else defaults.SFT_LORA_LR)
    with waiting(f"Loading {model}"):
        from pentagym.models.local.chat import LocalModel
        from pentagym.trainer.imitation import Imitation

        local = LocalModel(model, lora_rank=rank, full=settings.full, seed=settings.seed)
    reading = (local.renderer, local.policy.context)
    train = Demonstrations(curated.conversations("train"), *reading)
    held_out = Demonstrations(curated.sample("validation", settings.eval_limit), *reading)
    _announce(curated, train, held_out)
    steps = settings.steps or max(defaults.SFT_STEPS, ceil(len(train) / settings.batch_size))

    fixed = {"batch_size": settings.batch_size, "lr": lr, "lora_rank": rank, "seed": settings.seed}
    identity = local.describe() | curated.describe() | fixed | {"eval_limit": settings.eval_limit}
    with RunFolder(out, "sft", identity, {"run": str(curated.run), "steps": steps}) as folder:
        loop = Imitation(local.policy, folder, lr)
        loop.run(train, held_out, steps, settings.batch_size, settings.seed)
        return SftResult(
            folder.run["results"]["loss_before"],
            folder.run["results"]["loss_after"],
            len(train),
            train.turns,
            dict(curated.left_out),
            dict(train.left_out),
            str(folder.path / "model"),
            steps,
            str(folder.path),
        )


def _announce(curated: Curated, train: Demonstrations, held_out: Demonstrations) -> None:
    if not len(train):
        raise InputError(f"{curated.run} has no turn that this model can learn{_left_out(train)}.")
    say(f"Conversations: {curated.tally()}.")
    for warning in curated.warnings:
        say(f"Warning: {warning}")
    say(f"Assistant turns: {train.turns} to train on{_left_out(train)}.")
    if held_out.left_out:
        say(f"For the held-out loss: {held_out.turns} turns{_left_out(held_out)}.")


def _left_out(shown: Demonstrations) -> str:
    return "".join(f"; {n} left out, {why}" for why, n in shown.left_out.items())
