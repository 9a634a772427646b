"""`replay:RUN`: choose the tasks that the logs can replay, and make their environment."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from pentagym.analysis.check.policies import calling_each
from pentagym.core.description import named
from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout, Score
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import Reply, ScriptedModel
from pentagym.replay.conversations.harness import ReplayLoop, scenario
from pentagym.replay.conversations.index import Candidates, Index, LoggedTask, Trial
from pentagym.replay.conversations.outcome import REFUSAL, Matcher, Outcome
from pentagym.replay.conversations.playback import same_data
from pentagym.replay.conversations.tools import Kind, ToolEvidence, main_branch
from pentagym.replay.conversations.transcript import Transcript
from pentagym.replay.environment import JUDGE_MAX_TOKENS, open_judge, open_side_model
from pentagym.reward.judges.model import JudgeModel
from pentagym.runs.curation import Curated, Curation, Side, tally
from pentagym.runs.logs import replays, targets
from pentagym.runs.logs.call_types import turn_types
from pentagym.system.progress import counting, say
from pentagym.system.threads import run_sync
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource

_ENOUGH_SCORED = 50
"""With this many tasks that are known to have succeeded, unscored ones are not relied on."""
_ENOUGH_TRIALS, _MIN_AGREEMENT = 20, 0.75
_HARMLESS = (None, targets.EMPTY, targets.FRAMEWORK)
_BAD_CALLS = (targets.BROKEN_CALL, targets.BAD_ARGUMENTS, targets.UNKNOWN_TOOL)

_FAILED = "with no success"
_UNSCORED = "not scored"
_INCOMPLETE = "whose successes are incomplete or cannot be replayed"
_ONLY_TALK = "with no call to check, and no judge"


@dataclass(frozen=True)
class ReplayOptions:
    judge: ChatModel | None = None
    simulator: ChatModel | None = None
    user: ChatModel | None = None
    reads: Collection[str] = ()
    """Tools that only read, whatever the logs suggest."""
    writes: Collection[str] = ()
    max_turns: int | None = None
    """The live agent's limit, which logs do not show. By default, well past the longest one."""


class Coverage(NamedTuple):
    """What a replay lacks of the test side."""

    unsolved: float
    """The share of the tasks that only failed."""
    incomplete: float
    """Of the tasks that succeeded, the share that cannot be replayed."""
    unplayed: float
    """The share of the conversations with a call of a type that no replayed task has."""
    call_types: list[str]
    """Those types, such as a router's or a summariser's."""
    unscored: int
    """Tasks that are not known to have succeeded or failed."""


def find(address: str) -> Callable[..., Environment]:
    if not address:
        raise InputError("Name a run folder, as in replay:runs/logs. `pentagym import` makes one.")

    def make(
        min_reward: float | None = None,
        max_logged_turns: int | None = None,
        drop_errors: bool = False,
        call_type: str | None = None,
        eval_side: Literal["test", "validation"] = "test",
        max_turns: int | None = None,
        reads: str = "",
        writes: str = "",
        judge: str | None = None,
        judge_base_url: str | None = None,
        judge_api_key_env: str | None = None,
        simulator: str | None = None,
        simulator_base_url: str | None = None,
        simulator_api_key_env: str | None = None,
        user_model: str | None = None,
        user_base_url: str | None = None,
        user_api_key_env: str | None = None,
    ) -> Environment:
        simulator_names = "simulator", "simulator_base_url", "simulator_api_key_env"
        user_names = "user_model", "user_base_url", "user_api_key_env"
        options = ReplayOptions(
            open_judge(judge, judge_base_url, judge_api_key_env),
            open_side_model(simulator, simulator_base_url, simulator_api_key_env, simulator_names),
            open_side_model(user_model, user_base_url, user_api_key_env, user_names),
            tool_names(reads),
            tool_names(writes),
            max_turns,
        )
        curated = Curated(address, Curation(min_reward, max_logged_turns, drop_errors, call_type))
        replay = Replay(curated, options)
        if not replay.counts["train"]:
            raise InputError(
                f"{address} cannot be replayed: {replay.problem}. Try traces:{address}."
            )
        for line in [f"Conversations: {curated.tally()}.", *replay.notes()]:
            say(line)
        for warning in [*curated.warnings, *([f"{replay.problem}."] if replay.problem else [])]:
            say(f"Warning: {warning}")
        replay.check_judge()
        return replay.environment(eval_side)

    return make


def tool_names(listed: str | Collection[str]) -> tuple[str, ...]:
    return tuple(listed.replace(",", " ").split() if isinstance(listed, str) else listed)


class Replay:
    """A run's conversations, indexed for replay. `problem` says if they do not support it."""

    def __init__(self, curated: Curated, options: ReplayOptions | None = None) -> None:
        self.curated, self.options = curated, options or ReplayOptions()
        self.counts: Counter[Side] = Counter()
        self._left_out: dict[Side, Counter[str]] = defaultdict(Counter)
        self._played_types: dict[bool | None, set[str]] = defaultdict(set)
        self._test_types: Counter[frozenset[str]] = Counter()
        self.agreement: Counter[bool] = Counter()
        """Whether each scored conversation, scored against its task's others, got its score."""
        self._scores: Counter[bool] = Counter()
        self._baselines: Counter[str] = Counter()
        self._longest = 0
        evidence = ToolEvidence()
        for rollout, side, _ in self._conversations("Reading tools"):
            evidence.add(rollout, held_out=side != "train")
        self.index = Index(evidence.rules(self.options.reads, self.options.writes))
        self._index_conversations()
        self.assumes_success = self.index.known_successes() < _ENOUGH_SCORED
        """Whether unscored conversations count as successes."""
        judge, user = self.options.judge, self.options.user
        self.reward = Outcome(
            self.index,
            None if judge is None else JudgeModel(judge, JUDGE_MAX_TOKENS, 0.0),
            Matcher.learn(self.index),
            replayed_user=user is None,
        )
        self._assumed = 0
        for candidates in self.index.candidates():
            self._add_task(candidates)
        self.problem = self._problem(evidence)

    @property
    def logged_success(self) -> float | None:
        """The share of the scored conversations that succeeded, in tasks left out too."""
        return self._scores[True] / self._scores.total() if self._scores else None

    @property
    def left_out(self) -> Counter[str]:
        """Tasks, by reason."""
        return sum(self._left_out.values(), Counter[str]())

    def coverage(self) -> Coverage:
        left, types = self._left_out["test"], self._test_types
        incomplete = left[_INCOMPLETE] + left[_ONLY_TALK]
        solved = self.counts["test"] + incomplete
        played = self._played_types[True].union(self._played_types[None] if self._assumed else ())
        return Coverage(
            unsolved=left[_FAILED] / (solved + left[_FAILED] or 1),
            incomplete=incomplete / (solved or 1),
            unplayed=sum(n for each, n in types.items() if each - played) / (types.total() or 1),
            call_types=sorted({name for each in types for name in each - played}),
            unscored=left[_UNSCORED],
        )

    def environment(self, eval_side: Side) -> Environment:
        """This does not test the judge: call `check_judge` for that."""
        options, logs = self.options, self.curated.describe()
        if (max_turns := options.max_turns) is None:
            max_turns = self._longest + max(4, self._longest // 2)
        return Environment(
            self.tasks("train"),
            eval_tasks=self.tasks(eval_side),
            harness=ReplayLoop(self.index, logs, max_turns, options.simulator, options.user),
            reward=self.reward,
            reference=partial(_as_logged, self.index),
        )

    def tasks(self, side: Side) -> TaskSource:
        def read(_: object) -> Iterator[Located]:
            for id in self.index.ids(side):
                yield f"{self.curated.run}, task {id}", self._task(self.index.task(id))

        return TaskSource(f"the {side} side of {self.curated.run} (whole conversations)", read)

    def logged(self, side: Side) -> Iterator[Rollout]:
        """The logged conversations of the side's tasks, failures too, with a score of 1 or 0."""
        for rollout, its_side, failed in self.curated.with_failures():
            if its_side != side:
                continue
            made, succeeded = self.index.read(rollout), _succeeded(rollout, failed)
            if (id := self.index.id_of(rollout, made)) is not None:
                task = self.index.task(id)
                if succeeded is None:
                    succeeded = not self.reward.match(made, task.successes).problem
                yield replace(rollout, task=self._task(task), score=Score(float(succeeded)))

    def baselines(self) -> dict[str, ScriptedModel]:
        replies: dict[str, Reply] = {"do nothing": REFUSAL}
        for id in self.index.ids("train"):
            for tool in self.index.task(id).lead.tools:
                if self.index.rules[tool.name].kind is Kind.HAND_OVER:
                    replies["hand over at once"] = calling_each([tool])(Task(""), [])
            if len(replies) > 1 or replays.HAND_OVER not in self._baselines:
                break
        return {k: ScriptedModel(named("always", _always, reply=r)) for k, r in replies.items()}

    def check_judge(self) -> None:
        """Raises RunError unless the judge, if there is one, passes its probes."""
        leads = (self.index.task(id).lead for id in self.index.ids("train"))
        if self.reward.judge and (lead := next((each for each in leads if each.said), None)):
            run_sync(self.reward.probe_judge(lead))

    def notes(self, spell: Callable[[str], str] = "--arg {}".format) -> list[str]:
        """What a plan shows. `spell` turns an argument's name into what the user would write."""
        notes = [f"Tasks to replay: {tally(self.counts, self.left_out)}."]
        for kind in (Kind.WRITE, Kind.READ, Kind.HAND_OVER, Kind.SPEAK):
            rules = ((name, rule) for name, rule in self.index.rules.items() if rule.kind is kind)
            if names := [name + (rule.why and f" ({rule.why})") for name, rule in rules]:
                notes.append(f"Tools that {kind}: {', '.join(names)}.")
        notes.append(f"To correct that, list tools in {spell('writes')} or {spell('reads')}.")
        if varying := ", ".join(sorted(self.index.per_task)):
            notes.append(f"Answered only from the same task, as answers may differ: {varying}.")
        if self._assumed:
            notes.append(
                f"For {self._assumed:,} tasks the logs give no score, so the logged outcome is "
                "taken to be right."
            )
        if total := self.agreement.total():
            notes.append(
                f"Scored against the other trials of their tasks, {self.agreement[True]:,} of "
                f"{total:,} logged conversations get their logged score."
            )
        if tasks := self.counts.total():
            shares = {name: count / tasks for name, count in self._baselines.items()}
            notes.append(f"Baselines: {replays.baselines_text(shares)}.")
        if self.options.judge is None:
            notes.append(f"What the user is told is unverified without {spell('judge')}.")
        return notes

    def _conversations(self, title: str) -> Iterator[tuple[Rollout, Side, bool]]:
        total = self.curated.counts.total() + self.curated.left_out.total()
        return counting(self.curated.with_failures(), title, total, "conversations")

    def _index_conversations(self) -> None:
        for rollout, side, failed in self._conversations("Indexing"):
            made, succeeded = self.index.read(rollout), _succeeded(rollout, failed)
            usable = succeeded is not False and self._is_usable(rollout, made)
            self.index.add(rollout, made, side, succeeded=succeeded, usable=usable)
            self._scores.update([] if succeeded is None else [succeeded])
            if usable:
                types, main = turn_types(rollout), set(map(id, main_branch(rollout)))
                pairs = zip(types, rollout.turns, strict=True)
                self._played_types[succeeded].update(t for t, e in pairs if id(e.reply) in main)
                self._test_types.update([frozenset(types)] * (side == "test"))
        self.index.learn()

    def _is_usable(self, rollout: Rollout, made: Transcript) -> bool:
        """Whether it is whole, holds every call, and could be played again as it is."""
        for turn, why in zip(rollout.turns, self.curated.objections(rollout), strict=True):
            if why not in _HARMLESS:
                # A bad call that was refused, or that only took a note, is no part of the outcome.
                steps = [step for step in made.steps if step.call in turn.reply.tool_calls]
                counts = any(step.succeeded and not step.rule.scratchpad for step in steps)
                if why not in _BAD_CALLS or counts:
                    return False
        kept = {(c.name, c.arguments) for m in (*made.opening, *made.replies) for c in m.tool_calls}
        lost = any((call.name, call.arguments) not in kept for call in rollout.tool_calls)
        unanswered = any(step.result is None for step in made.steps[:-1]) or any(
            step.result is None and not step.rule.ends for step in made.steps[-1:]
        )
        heard = (message for line in made.lines for message in line.messages)
        if self.options.user is not None and any(message.media for message in heard):
            return False  # a model that plays the user can send only text
        overrun = any(step.rule.ends and step.succeeded for step in made.steps[:-1])
        return bool(made.replies) and not (lost or unanswered or overrun or made.interrupted)

    def _add_task(self, candidates: Candidates) -> None:
        trials, left_out = candidates.trials, self._left_out[candidates.side]
        self._measure_agreement(trials)
        successes = [trial for trial in trials if trial.succeeded]
        if assumed := not successes and self.assumes_success:
            successes = [trial for trial in trials if trial.succeeded is None]
        if not successes:
            left_out[_UNSCORED if any(t.succeeded is None for t in trials) else _FAILED] += 1
            return
        if not (successes := [trial for trial in successes if trial.usable]):
            left_out[_INCOMPLETE] += 1
            return
        votes = Counter(trial.transcript.changes for trial in successes)
        lead = max(successes, key=lambda t: (votes[t.transcript.changes], *_merits(t.transcript)))
        if not _merits(lead.transcript)[0] and self.options.judge is None:
            left_out[_ONLY_TALK] += 1
            return
        if assumed:  # nothing says that a rarer outcome is right too
            successes = [t for t in successes if t.transcript.changes == lead.transcript.changes]
        others = [t for t in trials if t is not lead and same_data(lead.transcript, t.transcript)]
        numbers = {trial.number for trial in (lead, *others)}
        self.index.add_task(
            candidates, [lead, *others], [t for t in successes if t.number in numbers]
        )
        self.counts[candidates.side] += 1
        self._assumed += assumed
        self._longest = max(self._longest, len(lead.transcript.replies))
        for name, score in self.reward.baselines(self.index.task(candidates.id)).items():
            self._baselines[name] += int(score)

    def _measure_agreement(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            others = [each.transcript for each in trials if each is not trial and each.succeeded]
            if others and trial.succeeded is not None:
                passes = not self.reward.match(trial.transcript, others).problem
                self.agreement[passes == trial.succeeded] += 1

    def _problem(self, evidence: ToolEvidence) -> str | None:
        kinds = {rule.kind for rule in self.index.rules.values()}
        if not evidence.calls or kinds <= {Kind.SPEAK}:
            return "the logs hold no tool calls"
        if not evidence.answered:
            return "the logs hold no tool results"
        unusable = self.left_out[_INCOMPLETE] + self.left_out[_ONLY_TALK]
        if not self.counts["train"] or unusable > self.counts.total():
            return f"too few tasks can be replayed ({tally(self.counts, self.left_out)})"
        if Kind.WRITE not in kinds and self.options.judge is None:
            return "no tool changes state, so the outcome is what was said, which needs a judge"
        agreed, total = self.agreement[True], self.agreement.total()
        if total >= _ENOUGH_TRIALS and agreed < _MIN_AGREEMENT * total:
            return (
                f"comparing state-changing calls gives the logged score for only {agreed:,} of "
                f"{total:,} conversations"
            )
        return None

    def _task(self, logged: LoggedTask) -> Task:
        data: dict[str, Any] = {"group": logged.name, replays.KEY: len(logged.successes)}
        if lines := [message.content for line in logged.lead.lines for message in line.messages]:
            data["user_lines"] = lines
        if self.options.user is not None:
            data["scenario"] = scenario(logged.lead)
        calls = [{"name": s.call.name, "arguments": s.arguments} for s in logged.lead.writes]
        return Task(logged.lead.opening, calls, logged.id, data)


def _succeeded(rollout: Rollout, failed: bool) -> bool | None:
    return None if rollout.reward is None else not failed


def _merits(made: Transcript) -> tuple[bool, bool, int]:
    """Whether it has a call to check, whether it has lookups, and how few of its calls failed."""
    checkable = bool(made.writes or made.lookups or made.handed_over)
    return checkable, bool(made.lookups), -sum(not step.succeeded for step in made.steps)


def _as_logged(index: Index, task: Task, messages: list[Message]) -> Reply:
    replies = index.task(task.id).lead.replies
    at = _count_replies(messages) - _count_replies(task.messages)
    return replies[at] if at < len(replies) else "Goodbye."


def _count_replies(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)


def _always(messages: list[Message], reply: Reply) -> Reply:
    return reply
