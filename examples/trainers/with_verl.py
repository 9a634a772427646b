"""Write verl's data set and agent loop file, and print the command that trains on them.

python with_verl.py [--env ENV] [--model NAME] [--out FOLDER]
"""

import argparse
import shlex
from pathlib import Path

from pentagym.bridges.verl import write

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default=Path(__file__).with_name("one_word.py"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/verl")
options = parser.parse_args()

settings = [
    f"actor_rollout_ref.model.path={options.model}",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16",
    "actor_rollout_ref.actor.ppo_mini_batch_size=16",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16",
    "data.train_batch_size=16",
    "data.max_prompt_length=512",
    "data.max_response_length=512",  # for all of a rollout's turns and tool output
    "trainer.n_gpus_per_node=1",
    "trainer.logger=console",
]
print(write(options.env, out=options.out).next, shlex.join(settings))
