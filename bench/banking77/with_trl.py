"""TRL's side: `python -m bench.banking77.with_trl DATA OUT SEED PYTHON`. It reads OUT/rows.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from bench.banking77 import job
from bench.training.with_trl import SPARING, lora
from bench.training.workload import MODEL


class UntilReached(TrainerCallback):
    def __init__(self, evaluator: job.Evaluator) -> None:
        self._evaluator, self._seconds = evaluator, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        if state.global_step % job.EVAL_EVERY:
            return
        self._seconds += time.perf_counter() - self._since
        model.save_pretrained(folder := self._evaluator.out / "model")
        if self._evaluator.reached(folder, state.global_step, self._seconds):
            control.should_training_stop = True
        self._since = time.perf_counter()


def main(evaluator: job.Evaluator, seed: int) -> None:
    rows = json.loads((evaluator.out / "rows.json").read_text())
    teams = sorted({row["answer"] for row in rows})

    def right_team(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        replies = ["_".join(each[0]["content"].lower().split()) for each in completions]
        named = [[team for team in teams if team in reply] for reply in replies]
        return [float(found == [team]) for found, team in zip(named, answer, strict=True)]

    config = GRPOConfig(
        output_dir=str(evaluator.out),
        max_steps=job.MOST_STEPS,
        num_generations=job.SAMPLES,
        per_device_train_batch_size=job.TRL_MICRO_BATCH,
        gradient_accumulation_steps=job.TASKS_PER_STEP * job.SAMPLES // job.TRL_MICRO_BATCH,
        max_completion_length=job.MAX_TOKENS,
        learning_rate=job.LR,
        lr_scheduler_type="constant",
        adam_beta2=0.99,
        seed=seed,
        **SPARING,
    )
    set_seed(seed)  # for the adapter, which is made before the trainer sets it
    stop = UntilReached(evaluator)
    data = Dataset.from_list(rows)
    GRPOTrainer(MODEL, right_team, config, data, callbacks=[stop], peft_config=lora()).train()


if __name__ == "__main__":
    main(job.Evaluator(sys.argv[4], sys.argv[1], Path(sys.argv[2])), int(sys.argv[3]))
