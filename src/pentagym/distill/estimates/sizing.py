"""Size each stage of distilling to fit a time budget, and estimate its time and memory."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from pentagym.core import defaults
from pentagym.distill.estimates.speed import Speed
from pentagym.distill.estimates.workload import Work, Workload, span
from pentagym.distill.settings import DistillSettings, Sizes
from pentagym.models.tinker.billing import Tokens
from pentagym.trainer.sft import batch_tokens, default_steps, steps_per_epoch, validation_interval

PLANNED_SHARE = 0.85
"""The share of the budget that is planned. The rest is for a machine that slows down."""

# The most of the time that each held-out side gets before training is sized.
_SHARES = {"test_tasks": 0.3, "calibration_tasks": 0.2, "validation_tasks": 0.06}
_REPLAY_SHARES = {"test_tasks": 0.2, "calibration_tasks": 0.15, "validation_tasks": 0.1}
_TEST_TURNS_SHARE, _BASE_TEST_SHARE, _LOSS_SHARE = 0.05, 0.08, 0.01
_MIN_FOR_LOSS = 4
_SMALL_BATCH = 8
_MIN_LIVE_STEPS = 5
# On logged turns, RL adds a few points to SFT, and only after many updates.
_MIN_LOGGED_STEPS = defaults.STEPS // 2
_MAX_PIVOT_TRIALS = 2000
_FRAGMENTATION = 1.25
_THINKING_TOKENS = 2000  # far below its limit, which a model that thinks seldom reaches
_LOOPING_SHARE = 0.02  # of a tuned model's greedy replies, which run on to the limit


@dataclass(frozen=True)
class Available:
    """What there is to train and evaluate on."""

    live: bool
    conversations: int
    validation_conversations: int
    train_tasks: int
    validation_tasks: int
    test_tasks: int
    max_tokens: int | None
    """The limit for a turn that the environment sets, or that a model needs to think."""
    context: int
    judged_share: float
    """The share of the tasks that may need a call to the judge."""
    judge_seconds: float
    """What each such call adds."""
    calibration_tasks: int = 0
    continued: bool = False
    """The starting model is an earlier run's, so it is tested whatever that costs."""
    test_turns: int = 0
    """Only a replay has them, beside its test tasks."""
    replayed: bool = False
    thinks: bool = False

    @property
    def whole(self) -> bool:
        """Whether a task is a whole conversation. Calibration is always on single turns."""
        return self.live or self.replayed


@dataclass(frozen=True)
class Estimator:
    settings: DistillSettings
    available: Available
    load: Workload
    speed: Speed

    def fit(self, seconds: float) -> Sizes:
        """Flags win. Then comes enough evaluation for a verdict, then SFT, and then RL."""
        seconds = max(0.0, seconds)
        sizes = self._with_evaluation(seconds)
        rl_share = 0.0
        if self.available.live and self.settings.steps is None:
            rl_share = min(seconds / 2, self._added_by_rl(self._with_rl(sizes, math.inf)))
        elif self.settings.steps:
            sizes = self._with_rl(sizes, math.inf)
        sizes = self._with_sft(sizes, seconds - rl_share)
        sizes = self._with_rl(sizes, seconds)
        if self.settings.sft.eval_limit is None:
            for name in ("calibration_tasks", "test_tasks", "test_turns"):
                sizes = self._grown(sizes, seconds, name, vars(self.available)[name])
        with_base = replace(sizes, test_base=True)
        return with_base if self.total(with_base) <= seconds else sizes

    def stages(self, sizes: Sizes) -> dict[str, float]:
        """Seconds, by stage."""
        trained = 1 + bool(sizes.steps)
        validation, test = (
            trained * self._evaluation(sizes, tasks) + base * self._evaluation(sizes, tasks, True)
            for tasks, base in ((sizes.validation_tasks, 1), (sizes.test_tasks, sizes.test_base))
        )
        rl = {"RL": self._rl(sizes)} if sizes.steps else {}
        stages = {"SFT": self._sft(sizes), **rl, "validation": validation, "test": test}
        for name, turns in (
            ("calibration", sizes.calibration_tasks),
            ("hand-over", sizes.test_turns),
        ):
            if turns:
                stages[name] = self._evaluation(sizes, turns / self._turns(1))
        return stages

    def base_validation(self, sizes: Sizes) -> float:
        return self._evaluation(sizes, sizes.validation_tasks, True)

    def total(self, sizes: Sizes) -> float:
        return sum(self.stages(sizes).values())

    def peak_bytes(self, sizes: Sizes) -> float:
        """Batches of changing sizes leave gaps in the heap, which add to what training holds."""
        speed, load = self.speed, self.load
        longest = min(sizes.context, max(load.conversation.lengths))
        batch = load.prefix + load.conversation.tokens * self._conversations_in_a_step(sizes)
        tokens = max(longest, min(batch, load.prefix + speed.pass_tokens))
        rates = speed.rl if sizes.steps else speed.sft
        held = min(longest, rates.longest)
        training = min(tokens, max(held, speed.pass_tokens, tokens / 8)) * rates.token_bytes
        nodes = self._prompts(sizes.test_tasks).tokens + self._turns(sizes.test_tasks) * load.reply
        sampling = min(nodes, speed.cache_nodes) * speed.node_bytes + speed.loaded_bytes / 2
        sampling += speed.state_bytes
        rl = self.settings.rl
        # Full training adds gradients and AdamW's two moments, and a KL term the starting weights.
        copies = 3 + bool(rl.kl and sizes.steps) if rl.full else 0
        weights = copies * speed.weight_bytes + bool(sizes.steps) * speed.teacher_bytes
        if sizes.steps:
            kept = self._rl_step(sizes)[1].tokens * speed.kept_bytes
            weights += speed.packed_bytes + min(round(kept), speed.kept_budget)
        return speed.loaded_bytes + weights + max(_FRAGMENTATION * training, sampling)

    def judge_calls(self, sizes: Sizes) -> int:
        """An upper bound: a reply that is wrong in form, or equal to the logged one, needs none."""
        trained = 1 + bool(sizes.steps)
        replies = (trained + 1 + self._rl_validations(sizes)) * sizes.validation_tasks
        replies += (trained + sizes.test_base) * sizes.test_tasks
        replies += sizes.calibration_tasks + sizes.test_turns
        replies += (sizes.steps * sizes.tasks_per_step + sizes.pivot_trials) * sizes.samples
        return math.ceil(replies * self.available.judged_share)

    def billable(self, sizes: Sizes) -> Tokens:
        """On a service, which shares no prefixes. Every RL group is taken to be trained on."""
        load, trained = self.load, 1 + bool(sizes.steps)
        rollouts = (
            sizes.steps * min(sizes.tasks_per_step, self.available.train_tasks) * sizes.samples
        )
        tasks = (trained + self._rl_validations(sizes)) * sizes.validation_tasks
        tasks += trained * sizes.test_tasks + rollouts + sizes.pivot_trials * sizes.samples
        calls = self._turns(tasks) + sizes.calibration_tasks + sizes.test_turns
        base_calls = self._turns(sizes.validation_tasks + sizes.test_base * sizes.test_tasks)
        conversation = load.prefix + load.conversation.tokens
        supervised = sizes.sft_steps * self._conversations_in_a_step(sizes)
        supervised += self._losses(sizes) * sizes.loss_conversations
        rollout = conversation if self.available.whole else load.context + load.reply
        return Tokens(
            prefill=round((calls + base_calls) * load.context),
            sampled=round(calls * self._reply(sizes) + base_calls * self._reply(sizes, True)),
            trained=round(supervised * conversation + rollouts * rollout),
        )

    def epoch_steps(self, conversations: int) -> int:
        """SFT steps in one epoch over so many conversations."""
        usable = max(1, round(conversations * self.load.usable))
        total = max(1, round(usable * self.load.conversation.tokens))
        tokens = batch_tokens(self.load.prefix, total)
        return steps_per_epoch(usable, total, tokens, self.settings.sft.batch_size)

    def _with_evaluation(self, seconds: float) -> Sizes:
        settings, available, limit = self.settings, self.available, self.settings.sft.eval_limit
        logged = None if available.live else max(64, self.load.longest_reply * 3 // 2)
        turns = math.ceil(2 * self.load.turns)
        tasks = 1 if available.whole else turns
        least = Sizes(
            sft_conversations=1,
            sft_steps=settings.sft.steps or 1,
            loss_conversations=min(available.validation_conversations, limit or _MIN_FOR_LOSS),
            context=available.context,
            steps=0,
            tasks_per_step=settings.tasks_per_step or defaults.TASKS_PER_STEP,
            samples=settings.samples or defaults.SAMPLES,
            pivot_trials=0,
            max_tokens=settings.rl.max_tokens or available.max_tokens or logged,
            validation_tasks=min(available.validation_tasks, limit or tasks),
            test_tasks=min(available.test_tasks, limit or tasks),
            test_base=limit is not None or available.whole or available.continued,
            calibration_tasks=min(available.calibration_tasks, limit or turns),
            test_turns=min(available.test_turns, limit or turns),
        )
        if limit is not None:
            return least
        sizes = least
        shares = _REPLAY_SHARES if available.replayed else _SHARES
        there = vars(available) | {"loss_conversations": available.validation_conversations}
        rest = {"test_turns": _TEST_TURNS_SHARE, "loss_conversations": _LOSS_SHARE}
        for name, share in (shares | rest).items():
            sizes = self._grown(sizes, self.total(sizes) + share * seconds, name, there[name])
        base = self._evaluation(sizes, sizes.test_tasks, True)
        return replace(sizes, test_base=least.test_base or base <= _BASE_TEST_SHARE * seconds)

    def _with_sft(self, sizes: Sizes, seconds: float) -> Sizes:
        whole = replace(sizes, sft_conversations=self.available.conversations)
        if self.settings.sft.steps:
            return whole
        one_epoch = replace(whole, sft_steps=self.epoch_steps(self.available.conversations))
        if self.total(one_epoch) <= seconds:
            most = default_steps(one_epoch.sft_steps)
            return self._grown(one_epoch, seconds, "sft_steps", most)

        def one_epoch_of(count: int) -> Sizes:
            return replace(sizes, sft_conversations=count, sft_steps=self.epoch_steps(count))

        return self._largest(one_epoch_of, seconds, 1, self.available.conversations)

    def _with_rl(self, sizes: Sizes, seconds: float) -> Sizes:
        settings, whole = self.settings, self.available.whole

        def of(steps: int, batch: Sizes = sizes) -> Sizes:
            trials = min(
                steps * batch.tasks_per_step, self.available.train_tasks, _MAX_PIVOT_TRIALS
            )
            filtered = settings.rl.compares_rewards and not whole
            return replace(batch, steps=steps, pivot_trials=trials if filtered else 0)

        if settings.steps is not None:
            return of(settings.steps)
        # A hand-over goes by the model's probabilities, which RL sharpens on wrong replies too.
        # That is worth it only where RL can raise task success.
        if self.available.calibration_tasks and not whole:
            return of(0)
        found = self._largest(of, seconds, 0, defaults.STEPS)
        if found.steps >= _MIN_LOGGED_STEPS:
            return found
        if not whole:
            return of(0)
        small = replace(
            sizes,
            tasks_per_step=settings.tasks_per_step or _SMALL_BATCH,
            samples=settings.samples or _SMALL_BATCH,
        )
        found = self._largest(lambda steps: of(steps, small), seconds, 0, defaults.STEPS)
        return found if found.steps >= _MIN_LIVE_STEPS else of(0)

    def _added_by_rl(self, sizes: Sizes) -> float:
        return self.total(sizes) - self.total(replace(sizes, steps=0))

    def _grown(self, sizes: Sizes, seconds: float, name: str, most: int) -> Sizes:
        def of(value: int) -> Sizes:
            return replace(sizes, **{name: value})  # type: ignore[arg-type]

        return self._largest(of, seconds, getattr(sizes, name), most)

    def _largest(self, of: Callable[[int], Sizes], seconds: float, least: int, most: int) -> Sizes:
        larger = range(least + 1, most + 1)
        return of(least + bisect_right(larger, seconds, key=lambda n: self.total(of(n))))

    def _sft(self, sizes: Sizes) -> float:
        load, rates, steps = self.load, self.speed.sft, sizes.sft_steps
        seen = steps * self._conversations_in_a_step(sizes)
        prefixes = steps if self.speed.shares_prefixes else seen
        work = load.conversation * seen + span(0, load.prefix) * prefixes
        held_out = load.conversation * sizes.loss_conversations + span(0, load.prefix)
        setting_up = self.speed.load_seconds + load.seconds * sizes.sft_conversations
        validating = self._losses(sizes) * rates.forward_seconds(held_out)
        looking = self._looking(min(seen, sizes.sft_conversations) + sizes.loss_conversations)
        return setting_up + rates.seconds(work, steps) + validating + looking

    def _looking(self, conversations: float) -> float:
        """A stage sends each image through the vision tower once."""
        return conversations * self.load.images * self.speed.image

    def _losses(self, sizes: Sizes) -> int:
        """How often SFT measures its validation loss."""
        if self.settings.sft.steps is not None:
            return 2
        every = validation_interval(self.epoch_steps(sizes.sft_conversations), sizes.sft_steps)
        return 1 + max(1, round(sizes.sft_steps / every))

    def _conversations_in_a_step(self, sizes: Sizes) -> float:
        usable = max(1.0, sizes.sft_conversations * self.load.usable)
        given = self.settings.sft.batch_size
        return min(given, usable) if given else usable / self.epoch_steps(sizes.sft_conversations)

    def _rl_step(self, sizes: Sizes) -> tuple[Work, Work]:
        """The prompts, and all that is trained on. Every group is taken to be informative."""
        load, tasks = self.load, min(sizes.tasks_per_step, self.available.train_tasks)
        if self.available.whole:
            prompts = load.conversation * (tasks * sizes.samples / 2)  # samples share much
        else:
            prompts = span(load.prefix, max(load.prefix, load.context)) * tasks
        prompts += span(0, load.prefix)
        tokens = 0 if self.available.whole else tasks * sizes.samples * load.reply
        return prompts, prompts + Work(tokens, tokens * load.context, tokens)

    def _rl(self, sizes: Sizes) -> float:
        tasks = min(sizes.tasks_per_step, self.available.train_tasks)
        prompts, work = self._rl_step(sizes)
        replies = self._turns(tasks * sizes.samples)
        sampling = self._sampling(sizes, prompts, replies, self.settings.options.concurrency)
        sampling += (
            tasks * sizes.samples * self.available.judged_share * self.available.judge_seconds
        )
        # A KL term takes a forward pass of the starting model, and a teacher one of its own.
        forwards = bool(self.settings.rl.kl) + self.speed.teacher_bytes / max(
            1, self.speed.weight_bytes
        )
        # The sampler has done the forward pass of a step that it can keep.
        forwards -= work.tokens <= self.speed.kept_nodes
        training = self.speed.rl.seconds(work, 1) + forwards * self.speed.rl.forward_seconds(work)
        setting_up = 2 * self.speed.load_seconds + sizes.pivot_trials / tasks * sampling
        validating = self._rl_validations(sizes) * self._evaluation(sizes, sizes.validation_tasks)
        drawn = sizes.steps * tasks + sizes.pivot_trials
        looking = self._looking(min(drawn, self.available.conversations))
        return setting_up + sizes.steps * (sampling + training) + validating + looking

    def _rl_validations(self, sizes: Sizes) -> int:
        every = self.settings.options.eval_every
        return 1 + math.ceil(sizes.steps / every) if every and sizes.steps else 0

    def _evaluation(self, sizes: Sizes, tasks: float, untrained: bool = False) -> float:
        prompts, replies = self._prompts(tasks), self._turns(tasks)
        sampling = self._sampling(
            sizes, prompts, replies, self.settings.eval_concurrency, untrained
        )
        rendering = 2 * self.load.seconds * replies / self.load.turns
        judging = tasks * self.available.judged_share * self.available.judge_seconds
        looking = self._looking(replies / self.load.turns)
        return self.speed.load_seconds + rendering + sampling + judging + looking

    def _sampling(
        self, sizes: Sizes, prompts: Work, replies: float, concurrency: int, untrained: bool = False
    ) -> float:
        limit, reply = self._longest_reply(sizes), self._reply(sizes, untrained)
        steps = replies * reply / concurrency + (limit if untrained else (limit + reply) / 2)
        return self.speed.sampling_seconds(prompts, replies * reply, steps)

    def _reply(self, sizes: Sizes, untrained: bool = False) -> float:
        """An untrained model may stop as the logs do or run on, so the middle is taken."""
        limit = self._longest_reply(sizes)
        reply = min(limit, self.load.reply)
        return reply + (limit - reply) * (0.5 if untrained else _LOOPING_SHARE)

    def _longest_reply(self, sizes: Sizes) -> int:
        limit = sizes.max_tokens or defaults.LOCAL_MAX_TOKENS
        usual = max(_THINKING_TOKENS, self.load.longest_reply)
        return min(limit, usual) if self.available.thinks else limit

    def _prompts(self, tasks: float) -> Work:
        load, turns = self.load, self._turns(tasks)
        if not self.speed.shares_prefixes:
            return span(0, load.context) * turns
        return load.conversation * (turns / load.turns) + span(0, load.prefix)

    def _turns(self, tasks: float) -> float:
        return tasks * self.load.turns if self.available.whole else tasks
