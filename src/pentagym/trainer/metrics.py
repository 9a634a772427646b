"""`metrics.jsonl`: a line for each step, and the warnings that follow from them."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.rollout.files import LineLog, atomic
from pentagym.rollout.summary import Tally
from pentagym.trainer.learner import Update

Row = dict[str, Any]

_COLLAPSE_STEPS = 3


def measure(step: int, groups: list[list[Rollout]], update: Update, sampler_computed: int) -> Row:
    tally = Tally(len(groups[0]))
    rollouts = [rollout for group in groups for rollout in group]
    for rollout in rollouts:
        tally.add(rollout)
    summary = tally.summary(0.0, "")
    turns = [turn.tokens for rollout in rollouts for turn in rollout.turns if turn.tokens]
    logprobs = [value for tokens in turns for value in tokens.logprobs]
    # A turn on its own would compute its prompt and all of its reply but the last token.
    unshared = summary.prompt_tokens + summary.completion_tokens - len(turns) + update.tokens
    return {
        "step": step,
        "reward": summary.mean_reward,
        "failed": summary.failed,
        "useful_groups": update.useful_groups,
        # The mean surprise of sampled tokens estimates the entropy without bias, and costs nothing.
        "entropy": -fmean(logprobs) if logprobs else None,
        "logprob_gap": update.logprob_gap,
        "gradient_norm": update.gradient_norm,
        "tokens_sampled": summary.completion_tokens,
        "tokens_computed": sampler_computed + update.computed,
        "tokens_saved": max(0, unshared - sampler_computed - update.computed),
        "parts": summary.parts,
        "environments": {name: asdict(part) for name, part in summary.environments.items()},
        "statuses": summary.statuses,
    }


def format_row(row: Row, steps: int) -> str:
    def shown(key: str, style: str) -> str:
        return "-" if row[key] is None else format(row[key], style)

    saved = row["tokens_saved"] / max(1, row["tokens_saved"] + row["tokens_computed"])
    failed = f" ({row['failed']} failed)" if row["failed"] else ""
    return (
        f"step {row['step']:>{len(str(steps))}}/{steps}  reward {shown('reward', '.3f')}{failed}"
        f"  useful {row['useful_groups']:4.0%}  entropy {shown('entropy', '.2f')}"
        f"  gap {shown('logprob_gap', '.0e'):5}  saved {saved:.0%}  {row['seconds']:.1f}s"
    )


class MetricsLog:
    def __init__(self, folder: Path, steps_done: int) -> None:
        """Drops the lines of steps after `steps_done`, which are about to be taken again."""
        path = folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True)[:steps_done] if path.exists() else []
        lines = [line for line in lines if line.endswith(b"\n")]
        try:
            self.rows: list[Row] = [jsonio.loads(line) for line in lines]
        except ValueError:
            raise InputError(f"{path} is damaged. Delete it to resume without it.") from None
        with atomic(path) as draft:
            draft.write_bytes(b"".join(lines))
        self._log = LineLog(path)

    def append(self, row: Row) -> None:
        self.rows.append(row)
        self._log.append(row)

    def close(self) -> None:
        self._log.close()


def warning(rows: list[Row]) -> Row:
    """What to add to the last of these rows, if anything."""
    useless = _useless_streak(rows)
    due = useless == _COLLAPSE_STEPS or (useless and useless % 20 == 0)
    return {"warning": _collapse(useless, rows[-1]["reward"])} if due else {}


def _useless_streak(rows: list[Row]) -> int:
    return next((i for i, row in enumerate(reversed(rows)) if row["useful_groups"]), len(rows))


def _collapse(steps: int, reward: float | None) -> str:
    said = f"Nothing was learned in the last {steps} steps: no task's samples differed in reward."
    if reward is not None and reward >= 1:
        return f"{said} The tasks look solved: stop here, or add harder ones."
    return (
        f"{said} If the model never succeeds, use easier tasks, partial credit or more --samples. "
        "If it has collapsed onto one answer, start again with a lower --lr or more "
        "--tasks-per-step."
    )
