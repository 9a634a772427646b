"""TRL's side: `python -m bench.sft.with_trl ROWS [checkpointing]`."""

import json
import sys
import tempfile
from pathlib import Path

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from bench.training import workload
from bench.training.with_trl import Stopwatch, lora


def example(ids: list[int], trained: list[int]) -> dict[str, list[int]]:
    chosen = set(trained)
    return {"input_ids": ids, "completion_mask": [int(at in chosen) for at in range(len(ids))]}


def config(conversations: int, out: str, checkpointing: bool) -> SFTConfig:
    """One conversation at a time needs no padding and no mask. Nothing is cut."""
    return SFTConfig(
        output_dir=out,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=conversations,
        max_length=None,
        completion_only_loss=True,
        learning_rate=workload.LR,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=checkpointing,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main(rows: list[dict[str, list[int]]], checkpointing: bool) -> None:
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        result = SFTTrainer(
            workload.MODEL,
            config(len(rows), out, checkpointing),
            train_dataset=Dataset.from_list([example(**row) for row in rows]),
            callbacks=[stopwatch],
            peft_config=lora(),
        ).train()
    start, end = stopwatch.times
    print(json.dumps({"seconds": end - start, "loss": result.training_loss}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), "checkpointing" in sys.argv[2:])
