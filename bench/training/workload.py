"""The job that both trainers are given. Each imports this in its own environment."""

import json
from dataclasses import dataclass
from random import Random

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 16
LORA_ALPHA = 32
LR = 1e-5
SAMPLES = 8

_WORDS = [
    "order",
    "refund",
    "card",
    "parcel",
    "account",
    "price",
    "night",
    "river",
    "table",
    "music",
    "window",
    "garden",
]


@dataclass(frozen=True)
class Shape:
    system_tokens: int
    new_tokens: int
    """In each turn."""
    turns: int = 1
    tasks: int = 2

    @property
    def sampled(self) -> int:
        """Tokens in one step."""
        return self.tasks * SAMPLES * self.turns * self.new_tokens


SHAPES = {
    "agent": Shape(400, 24),
    "reasoning": Shape(16, 96),
    "tools": Shape(128, 16, turns=7),  # six calls, and an answer
    "agent-batch": Shape(400, 24, tasks=20),
    "agent-context": Shape(4000, 24),
    "agent-turns": Shape(400, 24, turns=10),
}
TOOL_RESULT = " ".join(_WORDS * 2)


def prompts(shape: Shape, steps: int) -> list[list[dict[str, str]]]:
    """Each word is one token. The system prompt is shared, and every task is different."""
    random = Random(0)
    system = {"role": "system", "content": " ".join(random.choices(_WORDS, k=shape.system_tokens))}
    questions = [" ".join(random.choices(_WORDS, k=8)) for _ in range(steps * shape.tasks)]
    return [[system, {"role": "user", "content": f"{text}: write a story."}] for text in questions]


def report(seconds: list[float], new_tokens: int) -> None:
    print(json.dumps({"seconds": seconds, "new_tokens": new_tokens}))
