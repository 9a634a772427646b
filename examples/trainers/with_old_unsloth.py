"""Train a LoRA adapter on a single-turn environment, with an Unsloth as old as 2026.1.4.

python with_old_unsloth.py [--env ENV] [--model NAME] [--steps N]
"""

from unsloth import FastLanguageModel  # isort: skip (first, since it patches TRL)

import argparse
from pathlib import Path

import torch
from trl import GRPOConfig, GRPOTrainer

from pentagym.bridges.unsloth import SingleTurn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default=Path(__file__).with_name("one_word.py"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

model, tokenizer = FastLanguageModel.from_pretrained(options.model, 2048, load_in_4bit=False)
model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32)
args = GRPOConfig(
    output_dir="runs/unsloth",
    max_steps=options.steps,
    learning_rate=1e-3,
    warmup_steps=0,
    num_generations=8,
    per_device_train_batch_size=16,
    gradient_accumulation_steps=1,
    max_completion_length=16,
    use_cpu=not torch.cuda.is_available(),
    optim="adamw_torch",
    logging_steps=1,
    report_to="none",
)
args.max_prompt_length = None  # or TRL 0.24 cuts the start off a prompt of over 512 tokens
gym = SingleTurn(options.env, tokenizer)
trainer = GRPOTrainer(model, gym.reward, args, gym.dataset(), processing_class=tokenizer)
trainer.train()
model.save_pretrained("runs/unsloth/adapter")
