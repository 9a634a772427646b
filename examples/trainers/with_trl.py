"""Train with TRL's GRPOTrainer, and print the held-out reward before and after.

pip install trl peft && python with_trl.py [--env ENV] [--model NAME] [--steps N]
"""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from pentagym.bridges.trl import Bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default=Path(__file__).with_name("one_word.py"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

args = GRPOConfig(
    output_dir="runs/trl",
    max_steps=options.steps,
    learning_rate=1e-3,
    num_generations=8,
    per_device_train_batch_size=16,
    num_generations_eval=1,
    per_device_eval_batch_size=16,
    max_completion_length=512,  # for all of a rollout's turns and tool output
    use_cpu=not torch.cuda.is_available(),
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=1,
    report_to="none",
)
gym = Bridge(options.env)
trainer = GRPOTrainer(
    options.model,
    gym.reward,
    args,
    gym.dataset(),
    rollout_func=gym.rollout,
    eval_dataset=gym.dataset("eval"),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
)
before = trainer.evaluate()["eval_reward"]
trainer.train()
print(json.dumps({"reward_before": before, "reward_after": trainer.evaluate()["eval_reward"]}))
