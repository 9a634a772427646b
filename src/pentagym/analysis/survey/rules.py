"""The heuristics: which stage a file belongs to, and what counts as a README's claim.

They hold the field's common words, and no framework's name or layout.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

_VOCABULARY = {
    "tasks": "task taskset dataset benchmark problem prepare preprocess",
    "harness": "harness agent agentic tool toolbox toolset mcp scaffold",
    "rollout": "rollout trial job runner orchestrator orchestration sampler generation inference "
    "trajectory sandbox container docker vllm sglang",
    "reward": "reward verifier verify verification grader grade grading judge rubric score scorer "
    "scoring",
    "trainer": "trainer train training learner optimizer optim loss advantage grpo ppo dpo sft "
    "fsdp finetune",
}
STAGES = tuple(_VOCABULARY)

_STAGE_OF = {
    form: stage
    for stage, words in _VOCABULARY.items()
    for word in words.split()
    for form in (word, f"{word}s", f"{word}es", f"{word[:-1]}ies")
}
_CLAIMS = {
    "tasks": r"task ?sets?|tasks|data ?sets|benchmarks|environments",
    "harness": r"harness(es)?|agent (loop|scaffold)s?|tool[- ](use|calling)|multi-turn|agentic",
    "rollout": r"rollouts?|trajector(y|ies)|sandbox(es|ed)?|inference|in parallel",
    "reward": r"rewards?|verifiers?|verification|graders?|rubrics?|judges?",
    "trainer": r"train(s|ers?|ing)?|fine-?tun(e|ing)|grpo|ppo|dpo|sft",
}
_CLAIM = {stage: re.compile(rf"\b({words})\b", re.IGNORECASE) for stage, words in _CLAIMS.items()}

_SOURCE = re.compile(r"\.(py|rs|go|ts|js|java|kt|jl|cc|cpp|cu)$")
_ASIDE = re.compile(
    r"(^|/)(\.[^/]*|tests?|docs?|examples?|tutorials?|notebooks|vendor(ed)?|third_?party"
    r"|node_modules|site-packages)/|(^|/)(test_[^/]*|conftest\.py)$|[._](test|spec|min|pb2)\.\w+$"
    r"|^(scripts|tools|bench)/"  # at the top, these hold the maintainers' chores
)
_TOP = re.compile(r"(src/)?[^/]+/")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_DEFINITION = re.compile(r"\b(?:def|class|fn|func|function|struct) (\w{1,100})")
_ENVIRONMENTS = re.compile(r"(^|/)env(ironment)?s/")
_MACHINE = re.compile(r"sandbox|container|docker|\bpods?\b", re.IGNORECASE)
_INSTALLS = re.compile(r"\b(def|fn|func|function) _?install\(")
_GRADIENT = re.compile(
    r"\.backward\(|optim\w{0,9}\.step\(|\b(value_and_grad|apply_gradients|forward_backward\w*)\("
    r"|def (compute_loss|training_step)\("
)
_NOT_PROSE = re.compile(r"<[^<>]{0,999}>|\]\([^()]{0,999}\)|https?://\S+|[][*#|`]")
_QUOTED = 45


def is_source(path: str) -> bool:
    return bool(_SOURCE.search(path)) and not _ASIDE.search(path)


def package_of(paths: Sequence[str]) -> str:
    """The package that holds most of the code. Its name is the project's, and no stage's."""
    tops = Counter(top[0] for top in map(_TOP.match, paths) if top)
    for top, count in tops.most_common(1):
        telling = PurePosixPath(top).name in STAGES or _ENVIRONMENTS.search(top)
        if count > len(paths) / 2 and f"{top}__init__.py" in paths and not telling:
            return top
    return ""


def stage_of(path: str, code: str = "") -> str | None:
    stage = _by_names(path, code)
    if stage == "harness" and _INSTALLS.search(code):
        return "rollout"  # it runs somebody else's agent
    if stage is None and _ENVIRONMENTS.search(path):
        # The word means a set of tasks to some, and to others the machine that one runs in.
        return "rollout" if len(_MACHINE.findall(code)) > code.count("\n") / 50 else "tasks"
    return stage


def updates_weights(code: str) -> bool:
    return bool(_GRADIENT.search(code))


def claims(readme: str) -> dict[str, str]:
    """For each stage that the README's prose speaks of: the first place where it does."""
    prose = " ".join(_NOT_PROSE.sub(" ", " ".join(readme.split("```")[::2])).split())
    found = {stage: pattern.search(prose) for stage, pattern in _CLAIM.items()}
    return {stage: _around(prose, match) for stage, match in found.items() if match}


def _by_names(path: str, code: str) -> str | None:
    """By its folders from the inside out, then its name, then the names that it defines."""
    file = PurePosixPath(path)
    for name in (*reversed(file.parts[:-1]), file.stem):
        if named := _stages_in(name):
            return named[-1]  # a reward_trainer is a trainer
    defined = [_stages_in(name) for name in _DEFINITION.findall(code)]
    commonest = Counter(named[-1] for named in defined if named).most_common(1)
    return next((stage for stage, count in commonest if count >= len(defined) / 3), None)


def _around(prose: str, match: re.Match[str]) -> str:
    start, end = max(0, match.start() - _QUOTED), match.end() + _QUOTED
    before, after = prose[start : match.start()], prose[match.end() : end]
    before = f"... {before.partition(' ')[2]}" if start else before
    after = f"{after.rpartition(' ')[0]} ..." if end < len(prose) else after
    return before + match[0] + after


def _stages_in(name: str) -> list[str]:
    words = (word.lower() for word in _WORD.findall(name))
    stages = ("tasks" if word.endswith("bench") else _STAGE_OF.get(word) for word in words)
    return [stage for stage in stages if stage]
