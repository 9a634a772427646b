"""The stages of distilling. Each keeps a run folder of its own, from which it resumes."""

from copy import copy
from dataclasses import dataclass
from pathlib import Path

from pentagym.analysis.checking import check
from pentagym.core.errors import RunError
from pentagym.models.protocols import ChatModel
from pentagym.rollout.evaluation import evaluate
from pentagym.rollout.progress import say
from pentagym.rollout.summary import Summary
from pentagym.traces.courses import Course
from pentagym.traces.pivots import pivots
from pentagym.trainer.supervised import SftResult, SftSettings, fine_tune
from pentagym.trainer.training import train

# Trying a turn costs about half of training on it, so no more are tried than a run could use.
_MOST_PIVOT_TRIALS = 2000


@dataclass(frozen=True)
class RlSettings:
    steps: int
    tasks_per_step: int
    samples: int
    lr: float | None
    max_tokens: int | None
    seed: int


@dataclass(frozen=True)
class Stages:
    course: Course
    out: Path
    sft: SftSettings
    rl: RlSettings

    def check(self) -> None:
        say("\n== Checking the reward")
        findings = check(self.course.env).findings
        if serious := [f"{f.what} {f.fix}".strip() for f in findings if f.level == "serious"]:
            raise RunError(f"The check failed, so nothing was trained. {' '.join(serious)}")
        for finding in findings:
            if finding.level == "warning":
                say(f"Warning: {finding.what}")
        say("No serious finding.")

    def fine_tune(self, model: str | Path) -> SftResult:
        say("\n== Supervised fine-tuning")
        return fine_tune(self.course.curated, model, self.out / "sft", self.sft)

    def reinforce(self, model: str) -> str | None:
        """The trained model, or None if there was nothing to learn from."""
        say("\n== GRPO")
        env, rl = copy(self.course.env), self.rl
        env.eval_tasks = None  # every stage is examined in the same way, afterwards
        if not self.course.live:
            env = pivots(
                env,
                model,
                self.out / "pivots",
                samples=rl.samples,
                limit=min(rl.steps * rl.tasks_per_step, _MOST_PIVOT_TRIALS),
                seed=rl.seed,
                max_tokens=rl.max_tokens,
            )
            if next(iter(env.tasks), None) is None:
                return None
        return train(
            env, model, out=self.out / "rl", lora_rank=self.sft.lora_rank, **vars(rl)
        ).model

    def examine(self, name: str, model: str | Path | ChatModel, side: str) -> Summary:
        summary = evaluate(
            self.course.env,
            model,
            tasks=self.course.test if side == "test" else self.course.validation,
            out=self.out / side / name.lower().replace(" ", "-"),
            temperature=0,
            max_tokens=self.rl.max_tokens,
        )
        reward = "none" if summary.mean_reward is None else f"{summary.mean_reward:.3f}"
        say(f"{name} on {side}: {reward} ({summary.rollouts} scored, {summary.failed} failed)")
        return summary
