"""The job that both trainers are given. Each imports this in its own environment."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "banking77.py"

# Chosen on a fifth of the training file, for the fewest rollouts, which is what TRL's time follows.
TASKS_PER_STEP, SAMPLES, LR = 8, 4, 3e-4
TARGET = 0.8
EVAL_EVERY, MOST_STEPS = 4, 40
MAX_TOKENS = 12  # as the example has it
TRL_MICRO_BATCH = 8  # as many tokens as the fastest on the agent shape


@dataclass(frozen=True)
class Evaluator:
    """Measures a saved model with `pentagym eval`, whoever trained it."""

    python: str
    data: str
    out: Path

    def reached(self, model: str | Path, step: int, seconds: float) -> bool:
        """Prints a line of JSON. `seconds` is the time in training steps so far."""
        files = [f"--arg={side}={self.data}/{side}.csv" for side in ("train", "test")]
        flags = [f"--model={model}", f"--out={self.out}/{step}", "--temperature=0", "--json"]
        command = [self.python, "-m", "pentagym", "eval", EXAMPLE, *files, *flags]
        accuracy = json.loads(subprocess.check_output(command))["mean_reward"]
        print(json.dumps({"step": step, "seconds": seconds, "accuracy": accuracy}), flush=True)
        return accuracy >= TARGET
