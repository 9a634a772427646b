"""Held-out evaluation in a training run: before, now and then, and after."""

from dataclasses import asdict, dataclass
from typing import Any

from pentagym.core.task import Task
from pentagym.models.local.policy import Policy, on_torch_thread
from pentagym.rollout.evaluation import Evaluation
from pentagym.rollout.files import atomic_folder
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.progress import say
from pentagym.rollout.runner import Executor
from pentagym.rollout.summary import Summary
from pentagym.trainer.checkpoints import as_os_error
from pentagym.trainer.settings import Sitting
from pentagym.trainer.trackers import Trackers


@dataclass(frozen=True)
class Examiner:
    tasks: list[Task]
    executor: Executor
    policy: Policy
    folder: RunFolder
    sitting: Sitting
    trackers: Trackers

    async def before(self) -> None:
        if summary := await self._evaluate(0, "before training"):
            self.folder.save(before=asdict(summary))

    async def if_due(self, step: int) -> None:
        """The step's checkpoint comes first: a resumed run reuses the rollouts saved here."""
        every, known = self.sitting.eval_every, [entry["step"] for entry in self._history]
        if every and step and step % every == 0 and step not in known:
            await self._evaluate(step, f"after step {step}")

    async def after(self, step: int) -> None:
        if summary := await self._evaluate(step, None):
            self.folder.save(after=asdict(summary))

    @property
    def _history(self) -> list[dict[str, Any]]:
        return list(self.folder.run["results"].get("evaluations", ()))

    async def _evaluate(self, step: int, when: str | None) -> Summary | None:
        if not self.tasks:
            return None
        job = Evaluation(self.tasks, len(self.tasks), 1, self.sitting.concurrency, step=step)
        summary = await job.run(self.executor, self.folder, self.sitting.limits)
        self.trackers.log(step, {"held_out": {"reward": summary.mean_reward}})
        if when and summary.mean_reward is not None:
            counts = f"{summary.rollouts} scored, {summary.failed} failed"
            say(f"Held-out reward {when}: {summary.mean_reward:.3f} ({counts})")
        if self.sitting.eval_every:
            await self._record(step, summary)
        return summary

    async def _record(self, step: int, summary: Summary) -> None:
        entry = {"step": step, "reward": summary.mean_reward, "failed": summary.failed}
        best = self.folder.run["results"].get("best")
        if summary.mean_reward is not None and (not best or summary.mean_reward > best["reward"]):
            await on_torch_thread(self._keep_model)
            best = entry
        history = [*(earlier for earlier in self._history if earlier["step"] != step), entry]
        self.folder.save(evaluations=history, best=best)

    def _keep_model(self) -> None:
        with atomic_folder(self.folder.path / "best") as draft, as_os_error():
            self.policy.save(draft)
