"""The stages of distilling. Each keeps a run folder of its own, from which it resumes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from pentagym.analysis.check import check
from pentagym.core.errors import InputError, RunError, require
from pentagym.core.rollout import Rollout
from pentagym.distill.candidates import Candidate
from pentagym.distill.loaded import LoadedModel
from pentagym.distill.pivots import pivots
from pentagym.distill.plan import Budget, Plan
from pentagym.distill.settings import DistillSettings
from pentagym.distill.splits import Splits
from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.replay.turns import prose_texts
from pentagym.rollout.evaluate import evaluate
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import RUN_FILE, read_rollouts
from pentagym.runs.summary import Summary
from pentagym.system.progress import say, waiting
from pentagym.trainer.rl import train
from pentagym.trainer.servers import find_servers
from pentagym.trainer.sft import SftBudget, SftResult, fine_tune
from pentagym.trainer.tracking.metrics import NoSignal

_NO_SIGNAL = "the SFT model's samples never disagreed"
_NO_TIME = "the budget had no time left for it"

_FIXED_STAGES = "validation", "calibration", "hand-over"  # which take all their tasks, however slow
_TIMED_CALLS = 7
_OVERRUN_SHARE, _OVERRUN_MINUTES = 0.2, 5.0  # how far past its plan a run may go, if more
_EVALUATION_RESERVE = 0.6  # of its estimate: a verdict needs test tasks more than it needs steps


@dataclass(frozen=True)
class Stages:
    splits: Splits
    run: RunFolder
    settings: DistillSettings
    plan: Plan
    budget: Budget
    slowdown: float = 1.0
    """How long evaluation takes, as a multiple of the plan's estimate."""
    loaded: LoadedModel = field(default_factory=LoadedModel)

    def calibrated(self, base: Summary) -> "Stages":
        """The base model's validation shows how much time training must leave for the rest.

        The plan took half of its replies to run on to the limit. More than that makes the base
        model slow, but not the trained ones.
        """
        replies = [turn for rollout in read_rollouts(base.out) for turn in rollout.turns]
        running_on = sum(turn.stop == "token_limit" for turn in replies) / max(1, len(replies))
        expected = 60 * self.plan.base_minutes * max(1.0, 2 * running_on)
        return replace(self, slowdown=max(1.0, base.seconds / expected))

    def fine_tune(self, model: str | Path) -> SftResult:
        say("\n== Supervised fine-tuning")
        self.loaded.release()
        sizes = self.plan.sizes
        budget = SftBudget(
            sizes.sft_steps,
            sizes.sft_conversations,
            sizes.loss_conversations or None,
            sizes.context,
            self._end_of_training(),
        )
        curated, out = self.splits.curated, self.run.path / "sft"
        # A live environment's reward may rest on any word of a reply.
        prose = None if self.splits.live else partial(prose_texts, curated)
        timeout = self.settings.options.limits.call_timeout
        return fine_tune(curated, model, out, self.settings.sft, budget, prose, timeout)

    def train_rl(self, model: str) -> tuple[str | None, str | None]:
        """The trained model, or else why there is none. A resumed run keeps that outcome."""
        if "rl" not in self.run.record.results:
            say("\n== RL")
            self.loaded.release()
            found, reason = self._train_rl(model)
            folder = found and str(Path(found).relative_to(self.run.path))
            self.run.save(rl={"model": folder, "skipped": reason})
        outcome = self.run.record.results["rl"]
        return outcome["model"] and str(self.run.path / outcome["model"]), outcome["skipped"]

    def test(
        self, models: Mapping[str, str | Candidate], validation: Mapping[str, Summary]
    ) -> tuple[dict[str, Summary], int]:
        """Test every model on the same tasks. Also returns how many tasks there was time for.

        Each round takes the conversations that fit in half of the time that is left, at the last
        round's pace. No rollout is stopped midway, since the slow ones tend to be the wrong ones.
        """
        ends, sizes = self.splits.conversation_ends(), self.plan.sizes
        measured = sum(validation[name].seconds for name in models) / sizes.validation_tasks
        pace = max(measured, 60 * self.plan.stages["test"] / sizes.test_tasks)
        deadline = self._deadline() if self.settings.sft.eval_limit is None else math.inf
        done = self.run.record.results.get("tested", 0)
        summaries: dict[str, Summary] = {}
        while True:
            started = time.monotonic()
            room = (deadline - started) / 2 / pace
            if self.splits.live and not summaries and deadline < math.inf:
                # An environment's held-out tasks may be far slower than its validation tasks.
                room = min(room, self.settings.eval_concurrency)
            fitting = [end for end in ends if end <= done + room]
            count = max(done, ends[0], *fitting)
            if summaries and count == done:
                return summaries, count
            self.run.save(tested=count)
            limit = count if count < ends[-1] else None
            order = sorted(models, key=lambda name: models[name] != self.loaded.name)
            tested = {name: self.evaluate(name, models[name], "test", limit) for name in order}
            summaries = {name: tested[name] for name in models}
            if count > done:
                pace, done = (time.monotonic() - started) / (count - done), count

    def evaluate(
        self, name: str, model: str | ChatModel | Candidate, side: str, limit: int | None = None
    ) -> Summary:
        splits, turns = self.splits, self.splits.by_turn
        env, tasks = {
            "validation": (splits.env, splits.validation),
            "test": (splits.env, splits.test),
            "calibration": (turns.env, turns.calibration),
            "test-turns": (turns.env, turns.test),
        }[side]
        run = partial(
            evaluate,
            env,
            tasks=tasks,
            limit=limit,
            temperature=0,
            concurrency=self.settings.eval_concurrency,
            limits=self.settings.options.limits,
            # The run's own folder has checked the code. An edit since then has not been loaded.
            allow_code_change=self.splits.live or self.settings.options.allow_code_change,
        )
        if isinstance(model, Candidate):
            self.loaded.release()
            summary = self._try(run, model, side)
        else:
            out = self._folder(side) / name.lower().replace(" ", "-")
            summary = run(out=out, **self._sampling(model))
        if summary.cut_off:
            say(f"Warning: {summary.cut_off}")
        reward = "none" if summary.mean_reward is None else f"{summary.mean_reward:.3f}"
        say(f"{name} on {side}: {reward} ({summary.rollouts} scored, {summary.failed} failed)")
        return summary

    def latency(self, model: str) -> float:
        """Seconds for one call. The test side ran in batches, which says little about that."""
        env = copy(self.splits.by_turn.env)
        env.reward = _no_reward
        with TemporaryDirectory() as folder:
            timed = evaluate(
                env,
                tasks=self.splits.by_turn.test,
                out=Path(folder, "run"),
                limit=_TIMED_CALLS,
                temperature=0,
                concurrency=1,
                **self._sampling(model),
            )
            return median(rollout.seconds for rollout in read_rollouts(timed.out))

    def _sampling(self, model: str | ChatModel) -> dict[str, Any]:
        """The model and its settings, as `evaluate` takes them. A service has nothing to load."""
        sft, limit = self.settings.sft, {"max_tokens": self.plan.sizes.max_tokens}
        if isinstance(model, str) and sft.remote:
            return limit | {"model": model, "template_args": sft.template_args}
        return limit | {"model": self.loaded.open(model, sft) if isinstance(model, str) else model}

    def _try(self, run: Callable[..., Summary], candidate: Candidate, side: str) -> Summary:
        """The plan's token limit is not for it: it has another tokenizer, and it may think."""
        try:
            return run(
                candidate.model,
                out=self.run.path / candidate.folder / side,
                max_tokens=self.settings.rl.max_tokens,
                price=candidate.price,
                price_per_hour=candidate.price_per_hour,
            )
        except InputError as error:
            raise InputError(
                f"The candidate {candidate.label}: {error} A candidate with another name= starts "
                "afresh in this run."
            ) from None
        except RunError as error:
            raise RunError(
                f"The candidate {candidate.label} could not be evaluated. {error}\nThe same "
                "command goes on from here, with this candidate or without it."
            ) from None

    def _train_rl(self, model: str) -> tuple[str | None, str | None]:
        env, sizes, out = copy(self.splits.env), self.plan.sizes, self._folder("rl")
        rl, options, resumed = self.settings.rl, self.settings.options, (out / RUN_FILE).exists()
        # Unless RL is to pick a checkpoint, it is evaluated afterwards, as every stage is.
        env.eval_tasks = self.splits.validation if options.eval_every else None
        ends = self._end_of_training() if self.settings.steps is None else math.inf
        if not resumed and time.monotonic() + 30 * self.plan.stages["RL"] > ends:
            return None, _NO_TIME
        if not self.splits.whole and rl.compares_rewards:
            env = pivots(
                env,
                model,
                self._folder("pivots"),
                samples=sizes.samples,
                limit=sizes.pivot_trials,
                seed=rl.seed,
                max_tokens=sizes.max_tokens,
                temperature=rl.changed().get("temperature"),  # earlier runs stored None for 1
                concurrency=self.settings.eval_concurrency,
                limits=options.limits,
                settled=resumed,
            )
            if next(iter(env.tasks), None) is None:
                return None, _NO_SIGNAL
        # The step that is under way when the time is up still ends.
        minutes = (ends - time.monotonic()) / 60 - self.plan.stages["RL"] / sizes.steps
        keywords = rl.as_keywords() | options.as_keywords() | self.settings.servers.as_keywords()
        keywords |= {
            "allow_code_change": self.splits.live or options.allow_code_change,
            "steps": sizes.steps,
            "tasks_per_step": sizes.tasks_per_step,
            "samples": sizes.samples,
            "max_tokens": sizes.max_tokens,
            "max_minutes": None if ends == math.inf else max(minutes, 1e-3),
        }
        try:
            return train(env, model, out=out, limits=options.limits, **keywords).model, None
        except NoSignal:
            return None, _NO_SIGNAL

    def _deadline(self) -> float:
        """Close to the plan and within its budget, also on resume, unless flags overruled both."""
        plan = self.plan
        if plan.minutes > plan.max_minutes:
            return math.inf
        overrun = max(_OVERRUN_SHARE * plan.minutes, _OVERRUN_MINUTES) if plan.timed else math.inf
        return self.budget.started + 60 * min(plan.max_minutes, plan.minutes + overrun)

    def _end_of_training(self) -> float:
        """A slow test stage takes fewer tasks, and a resume runs the rest. Lost steps stay lost."""
        plan, deadline = self.plan, self._deadline()
        spare = (deadline - self.budget.started) / 60 - plan.minutes
        fixed = sum(plan.stages.get(name, 0.0) for name in _FIXED_STAGES) - plan.base_minutes
        evaluating = fixed + plan.stages["test"]
        reserve = min(_EVALUATION_RESERVE * evaluating, 0.75 * spare)
        return deadline - 60 * (evaluating + max(reserve, (self.slowdown - 1) * fixed))

    def _folder(self, name: str) -> Path:
        return self.run.path / f"{name}{self.run.record.results.get('folder_suffix', '')}"


def check_servers(env: Environment, settings: DistillSettings) -> None:
    """Try RL's inference servers and Ray cluster now, so that a mistake does not wait for SFT."""
    find_servers(settings.servers, settings.options.limits.call_timeout, full=settings.rl.full)
    if ray := settings.servers.ray:
        require("ray", "ray")
        from pentagym.rollout.ray.cluster import connected
        from pentagym.rollout.ray.pickling import Packer

        Packer().pack((env.harness, env.reward), "The environment")
        if isinstance(ray, str):
            with connected(ray):
                pass


def check_reward(splits: Splits, settings: DistillSettings) -> list[str]:
    """Returns the warnings, with one line for each kind."""
    say("\n== Checking the reward")
    with waiting("Checking"):
        findings = check(
            splits.env, concurrency=settings.eval_concurrency, limits=settings.options.limits
        ).findings
    # Logs cannot be corrected, and a local model takes tools that an endpoint would refuse.
    stopping = [f for f in findings if f.level == "serious" and (splits.live or f.name != "tools")]
    if stopping:
        reasons = " ".join(f"{finding.what} {finding.fix}".strip() for finding in stopping)
        raise RunError(f"The check failed, so nothing was trained. {reasons}")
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


def _no_reward(rollout: Rollout) -> float:
    """A judge's time is no part of the model's latency."""
    return 0.0
