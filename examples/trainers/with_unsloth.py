"""Train a LoRA adapter with a current Unsloth.

pip install unsloth && python with_unsloth.py [--env ENV] [--model NAME] [--steps N]
"""

from unsloth import FastLanguageModel  # isort: skip (first, since it patches TRL)

import argparse
from pathlib import Path

import torch
from trl import GRPOConfig, GRPOTrainer

from pentagym.bridges.unsloth import Bridge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default=Path(__file__).with_name("one_word.py"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

model, tokenizer = FastLanguageModel.from_pretrained(options.model, 2048, load_in_4bit=False)
if tokenizer.pad_token == tokenizer.eos_token:  # as with SmolLM2; the bridge would refuse it
    tokenizer.pad_token = tokenizer.unk_token
model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32)
args = GRPOConfig(
    output_dir="runs/unsloth",
    max_steps=options.steps,
    learning_rate=1e-3,
    warmup_steps=0,
    num_generations=8,
    per_device_train_batch_size=16,
    gradient_accumulation_steps=1,
    max_completion_length=512,  # for all of a rollout's turns and tool output
    use_cpu=not torch.cuda.is_available(),
    optim="adamw_torch",
    logging_steps=1,
    report_to="none",
)
gym = Bridge(options.env)
trainer = GRPOTrainer(
    model, gym.reward, args, gym.dataset(), processing_class=tokenizer, rollout_func=gym.rollout
)
trainer.train()
model.save_pretrained("runs/unsloth/adapter")
