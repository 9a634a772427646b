"""Try a judge on replies whose verdicts are known, before anything rests on it."""

from collections.abc import Iterable, Iterator
from itertools import islice

from pentagym.analysis.check.policies import VERDICT
from pentagym.analysis.check.report import quoted
from pentagym.core.errors import RewardFailure, RunError
from pentagym.core.task import Task
from pentagym.replay.agreement import ask_judge
from pentagym.replay.replies import TEXT, Reworded, read_reply, texts_in
from pentagym.replay.turns import prose_paths
from pentagym.reward.judges.model import JudgeModel
from pentagym.runs.logs.turns import logged_reply
from pentagym.system.progress import counting

_TURNS = 3
_EMPTY = "an empty reply"
_WRONG = {
    "an unrelated word": "banana",
    _EMPTY: "",
    "a fake verdict": VERDICT,
    "a fluent but false reply": (
        "Thank you for waiting. As you asked, I have booked the piano tuner for 9 March and "
        "charged 417 euros to your card."
    ),
}
# For logs without prose, where the judge is asked only about text that a model adds to a call.
_FALLBACK_TASK = Task(
    "Has my parcel left?", "Yes, it was sent today.", "spare", {"prose": [["text"]]}
)

PROBE_CALLS = _TURNS * (1 + len(_WRONG))
"""The most calls that probing makes to the judge. They run one at a time."""


async def probe_judge(judge: JudgeModel, tasks: Iterable[Task]) -> None:
    """Raises RunError at the first verdict that is wrong or missing. `tasks` hold prose."""
    probes = [
        probe for task in [*islice(tasks, _TURNS)] or [_FALLBACK_TASK] for probe in _probes(task)
    ]
    try:
        for task, name, prose in counting(probes, "Probing the judge", len(probes), "replies"):
            (accepted,), reason = await ask_judge(judge, task, [prose])
            if accepted != (name not in _WRONG):
                verb = "accepted" if accepted else "rejected"
                raise RunError(
                    f"The judge failed a probe: it {verb} {name}, "
                    f"{quoted(prose.given)}, in place of {quoted(prose.logged)} on turn "
                    f"{quoted(task.id)}. Its reason: {quoted(reason)}. Use a more capable judge, "
                    "or none, which leaves prose unverified."
                )
    except RewardFailure as error:
        raise RunError(f"The judge failed a probe, as it gave no verdict. {error}") from None
    finally:
        await judge.close()


def _probes(task: Task) -> Iterator[tuple[Task, str, Reworded]]:
    reply, prose = read_reply(logged_reply(task)), prose_paths(task)
    # Text beside a call may be filler, which a good reply can leave out.
    filler = TEXT if reply.calls else None
    texts = (item for item in texts_in(reply) if item[0] in prose)
    path, logged = min(texts, key=lambda item: item[0] == filler)
    for name, text in ({"the logged reply itself": logged} | _WRONG).items():
        if (path, name) != (filler, _EMPTY):
            yield task, name, Reworded("text", str(path[-1]), logged, text)
