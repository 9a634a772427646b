"""The stages of distilling. Each keeps a run folder of its own, from which it resumes."""

from collections import defaultdict
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from pentagym.analysis.checking import check
from pentagym.analysis.checking.report import Finding
from pentagym.core.errors import RunError
from pentagym.core.limits import Limits
from pentagym.distill.pivots import pivots
from pentagym.distill.splits import Course
from pentagym.models.protocols import ChatModel
from pentagym.replay.agreement import Agreement
from pentagym.rollout.evaluation import evaluate
from pentagym.rollout.event_loop import run_sync
from pentagym.rollout.progress import say
from pentagym.rollout.stored import RUN_FILE
from pentagym.rollout.summary import Summary
from pentagym.trainer.supervised import SftResult, SftSettings, fine_tune
from pentagym.trainer.training import train

# Trying a turn costs about half of training on it, so no more are tried than a run could use.
_MOST_PIVOT_TRIALS = 2000


@dataclass(frozen=True)
class RlSettings:
    steps: int
    tasks_per_step: int
    samples: int
    lr: float
    max_tokens: int | None
    seed: int


@dataclass(frozen=True)
class Stages:
    course: Course
    out: Path
    sft: SftSettings
    rl: RlSettings
    limits: Limits

    def check(self) -> list[str]:
        """Returns the warnings, with one line for each kind."""
        say("\n== Checking the reward")
        env = self.course.env
        findings, reward = check(env, limits=self.limits).findings, env.reward
        if serious := [f"{f.what} {f.fix}".strip() for f in findings if self._stops(f)]:
            raise RunError(f"The check failed, so nothing was trained. {' '.join(serious)}")
        # Its first use comes after fine-tuning, by when the run can no longer change judges.
        if isinstance(reward, Agreement) and not (self.out / "sft/model").exists():
            run_sync(reward.try_judge())
        kinds = defaultdict(list)
        for finding in findings:
            if finding.level in ("warning", "serious"):
                kinds[finding.level, finding.name].append(finding.what)
        warnings = [
            first + (f" ({len(rest):,} more about {name}.)" if rest else "")
            for (_, name), (first, *rest) in kinds.items()
        ]
        say("\n".join([*(f"Warning: {warning}" for warning in warnings), "The check passed."]))
        return warnings

    def _stops(self, finding: Finding) -> bool:
        """Logs cannot be corrected, and a local model takes tools that an endpoint would refuse."""
        return finding.level == "serious" and (self.course.live or finding.name != "tools")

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
                limits=self.limits,
                settled=(self.out / "rl" / RUN_FILE).exists(),
            )
            if next(iter(env.tasks), None) is None:
                return None
        out, rank = self.out / "rl", self.sft.lora_rank
        return train(env, model, out=out, lora_rank=rank, limits=self.limits, **vars(rl)).model

    def examine(self, name: str, model: str | Path | ChatModel, side: str) -> Summary:
        summary = evaluate(
            self.course.env,
            model,
            tasks=self.course.test if side == "test" else self.course.validation,
            out=self.out / side / name.lower().replace(" ", "-"),
            temperature=0,
            max_tokens=self.rl.max_tokens,
            limits=self.limits,
        )
        reward = "none" if summary.mean_reward is None else f"{summary.mean_reward:.3f}"
        say(f"{name} on {side}: {reward} ({summary.rollouts} scored, {summary.failed} failed)")
        return summary
