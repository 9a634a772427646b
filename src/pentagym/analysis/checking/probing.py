"""Everything that is checked without the model under test."""

from dataclasses import dataclass, field, replace
from random import Random

from pentagym.analysis.checking.cases import play_cases
from pentagym.analysis.checking.faults import failure_findings, tool_findings
from pentagym.analysis.checking.player import Player
from pentagym.analysis.checking.repeats import Repeats
from pentagym.analysis.checking.report import Finding
from pentagym.analysis.checking.scores import Scores
from pentagym.analysis.checking.task_sets import TaskSet, read_set, task_findings
from pentagym.analysis.checking.without_models import model_parts, plain_harness, plain_reward
from pentagym.core.limits import Limits
from pentagym.core.shares import WHOLE
from pentagym.core.task import Task
from pentagym.environment import Environment
from pentagym.reward.scoring import uses_sandbox
from pentagym.rollout.event_loop import run_sync

_SIZE = 20
_BRIEF_SIZE = 4
"""Hidden tests start sandboxes, which makes a rollout hundreds of times as costly."""


@dataclass
class Probed:
    tasks: int = 0
    eval_tasks: int = 0
    probed: int = 0
    findings: list[Finding] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    pass_marks: dict[str, float] = field(default_factory=dict)
    """The lowest reward that counts as a pass, by the name in a mixture. Where unknown, 1."""


@dataclass(frozen=True)
class Probing:
    size: int | None
    seed: int
    call_models: bool
    limits: Limits

    def run(self, env: Environment) -> Probed:
        if env._parts:
            return _joined({name: self.run(part) for name, part in env._parts.items()})
        random = Random(self.seed)
        brief = self.size is None and uses_sandbox(env.reward)
        size = self.size or (_BRIEF_SIZE if brief else _SIZE)
        training = read_set(env.tasks, size, random)
        held_out = read_set(env.eval_tasks, size // 4, random) if env.eval_tasks else None
        result = Probed(len(training.keys), len(held_out.keys) if held_out else 0)
        result.findings += task_findings(training, held_out)
        if hasattr(env.harness, "_probe"):  # a bridge's tasks, which bring their own solutions
            sample = _sample(training, held_out, size, random)
            run_sync(env.harness._probe(sample, self.limits, result))
            return result
        left_out = [] if self.call_models else model_parts(env.harness, env.reward)
        result.findings += [_not_probed(left_out)] if left_out else []
        harness = plain_harness(env.harness) if left_out else env.harness
        if harness is not None:
            reward = plain_reward(env.reward) if left_out else env.reward
            player = Player(harness, reward, env.reference, self.limits)
            repeats = Repeats(player, _sample(training, held_out, size, random), brief)
            run_sync(_play(repeats, training, bool(left_out), result))
        return result


def _sample(training: TaskSet, held_out: TaskSet | None, size: int, random: Random) -> list[Task]:
    unseen = held_out.sample if held_out else []
    room = min(len(training.sample), size - len(unseen))
    return random.sample(training.sample, room) + unseen


async def _play(repeats: Repeats, training: TaskSet, partial: bool, result: Probed) -> None:
    player, tasks = repeats.player, repeats.tasks
    try:
        await repeats.play_first()
        if all(rollout.status.failed for _, rollout in repeats.first):
            # Hundreds more would fail in the same way, each perhaps after a long wait.
            what = "Every first rollout failed, so the reward and the state were not probed."
            result.findings += [*failure_findings(player.log), Finding("unchecked", "lazy", what)]
            return
        cases = await play_cases(player, tasks, training.commonest)
        scores = Scores(cases, training, player.reference is not None, partial)
        repeated = await repeats.play_again()
    finally:
        await player.close()
    found = [*tool_findings(player.log), *failure_findings(player.log), *repeated]
    found += scores.findings()
    result.findings += [_qualified(finding) for finding in found] if partial else found
    result.probed, result.scores = len(tasks), scores.means()
    result.pass_marks[WHOLE.name] = scores.pass_mark()


def _qualified(finding: Finding) -> Finding:
    if finding.level != "ok" or finding.name == "tools":
        return finding
    return replace(finding, what=f"{finding.what.removesuffix('.')}, in the parts probed.")


def _not_probed(parts: list[str]) -> Finding:
    what = f"Not probed, as that would call a model: {', '.join(parts)}."
    return Finding("unchecked", "models", what, "Pass --call-models to allow a few hundred calls.")


def _joined(parts: dict[str, Probed]) -> Probed:
    """A mixture's environments each have their own harness, reward and reference."""
    whole = Probed()
    for name, part in parts.items():
        whole.tasks += part.tasks
        whole.eval_tasks += part.eval_tasks
        whole.probed += part.probed
        whole.findings += [replace(f, what=f"In {name}: {f.what}") for f in part.findings]
        whole.scores |= {f"{name}: {policy}": mean for policy, mean in part.scores.items()}
        whole.pass_marks[name] = part.pass_marks.get(WHOLE.name, 1.0)
    return whole
