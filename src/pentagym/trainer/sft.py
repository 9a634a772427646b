"""Fine-tune a model on a run folder's conversations: `pentagym sft`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.settings import check_count, check_positive
from pentagym.runs.curation import Curated, Curation
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import RUN_FILE, read_run
from pentagym.system.progress import counting, say, waiting
from pentagym.trainer.demonstrations import Demonstrations, Prose
from pentagym.trainer.devices import join_devices
from pentagym.trainer.schedule import index_batches, token_batches

_STEPS_IN_A_PASS = 10, 1000  # the default batch is sized to stay within these
_MOST_VALIDATIONS = 4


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
    """The updates that `model` has had."""
    out: str
    stopped: str | None = None
    """Why that is fewer than were planned."""


@dataclass(frozen=True)
class SftSettings:
    steps: int | None = None
    """None is `SFT_PASSES` over the conversations, or until the validation loss rises."""
    batch_size: int | None = None
    """In conversations. None sizes a batch in tokens."""
    lr: float | None = None
    lora_rank: int = defaults.LORA_RANK
    full: bool = False
    seed: int = 0
    eval_limit: int | None = None

    def __post_init__(self) -> None:
        check_positive(lr=self.lr)
        check_count(**{k: v for k, v in vars(self).items() if k not in ("full", "seed", "lr")})


@dataclass(frozen=True)
class SftBudget:
    """What a plan allows. None is no limit."""

    steps: int | None = None
    conversations: int | None = None
    validation_conversations: int | None = None
    context: int | None = None
    deadline: float = math.inf
    """On the monotonic clock."""


def sft(
    run: str | Path,
    model: str | Path,
    *,
    out: str | Path | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    lora_rank: int = defaults.LORA_RANK,
    full: bool = False,
    seed: int = 0,
    eval_limit: int | None = None,
    min_reward: float | None = None,
    max_logged_turns: int | None = None,
    drop_errors: bool = False,
    call_type: str | None = None,
) -> SftResult:
    """Train a local model to give the assistant turns of imported logs, or of a teacher's run.

    The arguments are those of `pentagym sft`. The same call on the same `out` resumes it, and a
    larger `steps` extends it. Raises InputError for bad input, and RunError if it cannot go on.
    """
    join_devices()
    settings = SftSettings(steps, batch_size, lr, lora_rank, full, seed, eval_limit)
    curated = Curated(run, Curation(min_reward, max_logged_turns, drop_errors, call_type))
    say(f"Conversations: {curated.tally()}.")
    for warning in curated.warnings:
        say(f"Warning: {warning}")
    return fine_tune(curated, model, out, settings, SftBudget())


def fine_tune(
    curated: Curated,
    model: str | Path,
    out: str | Path | None,
    settings: SftSettings,
    budget: SftBudget,
    prose: Prose | None = None,
) -> SftResult:
    if not isinstance(model, str | Path):
        raise InputError("Training needs the weights: give a Hugging Face id or a folder.")
    settings = _as_begun(settings, out)
    rank = None if settings.full else settings.lora_rank
    lr = settings.lr or (defaults.SFT_FULL_LR if settings.full else defaults.SFT_LORA_LR)
    with waiting(f"Loading {model}"):
        from pentagym.models.local.model import LocalModel
        from pentagym.trainer.imitation import Imitation, Schedule

        local = LocalModel(model, lora_rank=rank, full=settings.full, seed=settings.seed)
    reading = local.renderer, budget.context or local.policy.context, curated.objections
    total = min(curated.counts["train"], budget.conversations or curated.counts["train"])
    chosen = curated.sample("train", budget.conversations)
    train = Demonstrations(counting(chosen, "Tokenizing", total, "conversations"), *reading, prose)
    validation = curated.sample(
        "validation", settings.eval_limit or budget.validation_conversations
    )
    held_out = Demonstrations(validation, *reading)
    _announce(curated, train, held_out)

    sizes = train.sizes()
    own = [tokens for _, tokens in sizes]
    tokens = batch_tokens(int(median(shared for shared, _ in sizes)), sum(own))
    if settings.batch_size:
        batches = index_batches(len(train), settings.batch_size, settings.seed)
    else:
        batches = token_batches(own, tokens, settings.seed)
    in_a_pass = steps_in_a_pass(len(train), sum(own), tokens, settings.batch_size)
    steps = settings.steps or budget.steps or default_steps(in_a_pass)
    schedule = Schedule(batches, steps)
    if settings.steps is None:
        schedule = Schedule(batches, steps, validation_interval(in_a_pass, steps), budget.deadline)

    fixed = {"batch_size": settings.batch_size, "lr": lr, "lora_rank": rank, "seed": settings.seed}
    identity = local.describe() | curated.describe() | fixed | {"eval_limit": settings.eval_limit}
    with RunFolder(out, "sft", identity, {"run": str(curated.run), "steps": steps}) as folder:
        Imitation(local.policy, folder, lr, held_out).run(train, schedule)
        results = folder.run["results"]
        return SftResult(
            results["loss_before"],
            results["loss_after"],
            len(train),
            train.turns,
            dict(curated.left_out),
            dict(train.left_out),
            str(folder.path / "model"),
            results["steps"],
            str(folder.path),
            results.get("stopped"),
        )


def batch_tokens(prefix: int, total: int) -> int:
    """How many of `total` tokens go in a batch, beside a shared prefix that each step computes."""
    fewest, most = _STEPS_IN_A_PASS
    wanted = max(defaults.SFT_BATCH_TOKENS, prefix, total // most)
    return max(1, min(wanted, total // fewest))


def steps_in_a_pass(conversations: int, total: int, tokens: int, batch_size: int | None) -> int:
    if batch_size:
        return math.ceil(conversations / batch_size)
    return min(conversations, math.ceil(total / tokens))


def default_steps(in_a_pass: int) -> int:
    return max(defaults.SFT_STEPS, defaults.SFT_PASSES * in_a_pass)


def validation_interval(in_a_pass: int, steps: int) -> int:
    """A model can overfit only what it has seen before, so no more often than once a pass."""
    return max(in_a_pass, math.ceil(steps / _MOST_VALIDATIONS))


def _as_begun(settings: SftSettings, out: str | Path | None) -> SftSettings:
    """A run that has trained keeps its batch size and rate, even if the defaults have changed."""
    earlier = begun_with(out, "checkpoints")
    batch_size = settings.batch_size or earlier.get("batch_size")
    return replace(settings, batch_size=batch_size, lr=settings.lr or earlier.get("lr"))


def begun_with(out: str | Path | None, checkpoints: str) -> dict[str, Any]:
    """The settings of the run in `out`, if it has got as far as the folder `checkpoints`."""
    folder = Path(out or "").expanduser()
    begun = out and (folder / RUN_FILE).is_file() and (folder / checkpoints).is_dir()
    return dict(read_run(folder)["settings"]) if begun else {}


def _announce(curated: Curated, train: Demonstrations, held_out: Demonstrations) -> None:
    if not len(train):
        raise InputError(f"{curated.run} has no turn that this model can learn{_left_out(train)}.")
    say(f"Assistant turns: {train.turns} to train on{_left_out(train)}.")
    if held_out.left_out:
        say(f"For the validation loss: {held_out.turns} turns{_left_out(held_out)}.")


def _left_out(shown: Demonstrations) -> str:
    return "".join(f"; {n} left out, {why}" for why, n in shown.left_out.items())
