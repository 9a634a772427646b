"""Compare run folders: `pentagym compare`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from pentagym.analysis.comparing.arms import LOGGED_AGENT, Arm, Reread, logged_agent
from pentagym.analysis.comparing.comparison import compare_arms
from pentagym.analysis.comparing.page import as_html
from pentagym.analysis.comparing.results import Comparison
from pentagym.core.defaults import MARGIN
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.suggest import unknown
from pentagym.rollout import logged
from pentagym.rollout.files import atomic
from pentagym.rollout.logged_turns import logged_turn
from pentagym.rollout.prices import Prices
from pentagym.rollout.stored import read_rollouts, read_run


def compare(
    runs: Sequence[str | Path] | str | Path,
    *,
    names: Sequence[str] | None = None,
    baseline: str | None = None,
    candidate: str | None = None,
    prices: Mapping[str, tuple[float, float]] | None = None,
    margin: float = MARGIN,
    html: str | Path | None = None,
) -> Comparison:
    """Compare runs on the tasks that they share, and say whether the candidate can take over.

    The arguments are those of `pentagym compare`. `prices` gives, by a run's name, those of a
    million tokens in and out. Raises InputError for bad input, as with no task in common.
    """
    folders = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    named = _named(folders, names)
    page = None if html is None else _page_path(html)
    arms = {name: read_arm(folder) for name, folder in named.items()}
    notes = list(_notes(named, arms))
    baseline, candidate = _name_of(baseline, named), _name_of(candidate, named)
    if len(arms) > 1 and baseline is None:
        baseline = next(name for name in arms if name != candidate)
    arms = _priced(_with_logged_agent(arms), prices or {}, named)
    result = compare_arms(arms, baseline=baseline, candidate=candidate, notes=notes, margin=margin)
    if page is not None:
        with atomic(page) as draft:
            draft.write_text(as_html(result), encoding="utf-8")
    return result


def read_arm(folder: str | Path) -> Arm:
    """A run's rollouts, at the prices that it was given. Of training, the last held-out ones."""
    run = read_run(Path(folder))
    held_out = (r for r in read_rollouts(folder) if r.phase == "eval")
    steps = {rollout.step for rollout in held_out if rollout.reward is not None}
    if not steps:
        hints = {
            "train": "Its environment needs eval_tasks.",
            "distill": "Its evaluations are the folders in test/.",
            logged.KIND: "`pentagym rescore` can score logs.",
        }
        hint = hints.get(run.get("kind", ""), "`pentagym eval` makes them.")
        raise InputError(f"{folder} has no scored rollouts to compare. {hint}")
    last = max(steps, key=lambda step: step or 0)

    def read() -> Iterator[Rollout]:
        return (r for r in read_rollouts(folder) if r.phase == "eval" and r.step == last)

    settings = run.get("settings", {})
    prices = Prices(settings.get("price_in"), settings.get("price_out"))
    # Logs that were scored again are in a folder of another kind, but still name their source.
    return Arm(Reread(read), prices, run.get("kind") == logged.KIND or bool(next(read()).source))


def _named(folders: list[Path], names: Sequence[str] | None) -> dict[str, Path]:
    paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100, links stay
    if len(set(paths)) < len(paths):
        raise InputError("A run is given twice.")
    if names:
        if len(set(names)) != len(names) or len(names) != len(folders) or not all(names):
            raise InputError(f"Give each of the {len(folders)} runs a name of its own, or none.")
        return dict(zip(names, folders, strict=True))
    endings = (["/".join(path.parts[-depth:]) for path in paths] for depth in count(1))
    return dict(zip(next(e for e in endings if len(set(e)) == len(e)), folders, strict=True))


def _name_of(given: str | None, named: Mapping[str, Path]) -> str | None:
    """A run may be picked by its folder too."""
    if given is None or given in named:
        return given
    path = Path(given).expanduser().resolve()
    return next((name for name, folder in named.items() if folder.resolve() == path), given)


def _page_path(html: str | Path) -> Path:
    path = Path(html).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--html takes a file to write, such as report.html, not {html}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path.parent}: {error.strerror}.") from None
    return path


def _with_logged_agent(arms: dict[str, Arm]) -> dict[str, Arm]:
    """Runs on logged turns hold the logged agent's side too."""
    if not arms or LOGGED_AGENT in arms or any(arm.logged for arm in arms.values()):
        return arms
    first = next(iter(arms.values()))
    if not all(logged_turn(rollout.task) for rollout in first.rollouts):
        return arms
    tasks = Reread(lambda: (rollout.task for rollout in first.rollouts))
    return {LOGGED_AGENT: logged_agent(tasks), **arms}


def _priced(
    arms: dict[str, Arm], prices: Mapping[str, tuple[float, float]], named: Mapping[str, Path]
) -> dict[str, Arm]:
    priced = dict(arms)
    for given, price in prices.items():
        if (name := _name_of(given, named)) not in arms:
            raise InputError(unknown("run named", given, arms))
        priced[name] = replace(arms[name], prices=Prices.of(price))
    return priced


def _notes(named: Mapping[str, Path], arms: Mapping[str, Arm]) -> Iterator[str]:
    for name, arm in arms.items():
        if (step := next(iter(arm.rollouts)).step) is not None:
            yield f"{name} is a training run's last held-out evaluation, after step {step}."
    yield from run_notes({name: read_run(folder) for name, folder in named.items()})


def run_notes(runs: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """What their `run.json` files say against comparing them."""
    for name, run in runs.items():
        if run.get("kind") == "eval" and not run["results"]:
            yield f"{name} is unfinished, and the tasks that it lacks may be the hard ones."
        if run.get("kind") == logged.KIND:
            yield f"The scores of {name} come from its logs, and may follow another rule."
    rewards = {run.get("settings", {}).get("reward_digest") for run in runs.values()}
    if len(rewards - {None}) > 1:
        yield "The runs were scored by different rewards. `pentagym rescore` can give them one."
