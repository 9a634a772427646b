"""`--drop-system`: find the system prompt that all training logs have, and train without it."""

import re
from collections.abc import Iterator

from pentagym.core.errors import InputError
from pentagym.core.secrets import MASK
from pentagym.models.templates.dropped_system import droppable_system, set_dropped_system
from pentagym.models.templates.renderer import Renderer
from pentagym.runs.curation import Curated
from pentagym.runs.index import read_run
from pentagym.runs.logs.call_types import turn_types

# llama.cpp's Jinja has no escape for these, and a lone surrogate cannot be saved.
_UNWRITABLE = re.compile("[\x00-\x07\x0b\x0e-\x1f\ud800-\udfff]")
_MASKED_CONTACT = re.compile(r"person\d+@example\.com|5\D{0,2}5\D{0,2}0")


def shared_system(curated: Curated) -> str:
    """Raises InputError if there is none, or if the agent's requests could not match it exactly."""
    prompts = _system_prompts(curated)
    if not (first := next(prompts, None)):
        raise _refusal("a conversation does not open with a system prompt and a user's message")
    for other in (prompt or "" for prompt in prompts if prompt != first):
        pairs = enumerate(zip(first, other, strict=False))
        at = next((at for at, (a, b) in pairs if a != b), min(len(first), len(other)))
        shown = " and ".join(repr(text[max(0, at - 20) : at + 30]) for text in (first, other))
        raise _refusal(f"the logs' system prompts differ, as in {shown}")
    contacts = read_run(curated.run).settings.get("mask_contacts")
    if MASK in first or (contacts and _MASKED_CONTACT.search(first)):
        raise _refusal("the import masked a part of it, so the agent's own would not be recognised")
    if found := _UNWRITABLE.search(first):
        raise _refusal(f"it holds {found[0]!r}, which a chat template cannot")
    return first


def dropping(renderer: Renderer, prompt: str) -> Renderer:
    """The tokenizer is changed in place, so the model that is saved with it drops `prompt` too."""
    set_dropped_system(renderer.tokenizer, prompt)
    return Renderer(renderer.tokenizer, renderer.eos_ids, renderer.images)


def _system_prompts(curated: Curated) -> Iterator[str | None]:
    chosen = curated.curation.call_type
    for rollout in curated.conversations("train"):
        kinds = turn_types(rollout) if chosen else [chosen] * len(rollout.turns)
        for turn, kind in zip(rollout.turns, kinds, strict=True):
            if turn.parent is None and kind == chosen:
                yield droppable_system(turn.inputs)


def _refusal(why: str) -> InputError:
    return InputError(f"--drop-system needs one system prompt that never changes, but {why}.")
