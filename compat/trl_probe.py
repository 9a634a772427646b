"""Runs in a TRL environment: trains the tiny model, and prints what reached TRL's loss.

python trl_probe.py MODEL CASE...
"""

import json
import os
import subprocess
import sys

import torch
import trainer_envs as envs
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from pentagym.bridges.trl import Bridge
from pentagym.bridges.unsloth import SingleTurn

MODEL = sys.argv[1]
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)


class Watched(GRPOTrainer):
    def _generate_single_turn(self, prompts, *more, **named):
        result = super()._generate_single_turn(prompts, *more, **named)
        if hasattr(self, "rollout_func"):
            self.generated += zip(prompts, result[0], strict=True)
        return result

    def compute_loss(self, model, inputs, *more, **named):
        masks = inputs.get("tool_mask", inputs["completion_mask"])
        for at, advantage in enumerate(inputs["advantages"].tolist()):
            kept = inputs["completion_mask"][at].bool()
            prompt = inputs["prompt_ids"][at][inputs["prompt_mask"][at].bool()].tolist()
            ids, mask = inputs["completion_ids"][at][kept].tolist(), masks[at][kept].tolist()
            self.rows.append({"prompt": prompt, "ids": ids, "mask": mask, "advantage": advantage})
        return super().compute_loss(model, inputs, *more, **named)


def train(gym, **settings):
    usual = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 8}
    usual |= {"max_completion_length": 200, "learning_rate": 1e-3, "scale_rewards": "none"}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    args = GRPOConfig("out", use_cpu=True, bf16=False, **quiet, **usual | settings)
    hook = {"rollout_func": gym.rollout} if isinstance(gym, Bridge) else {}
    trainer = Watched(MODEL, gym.reward, args, gym.dataset(), **hook)
    trainer.rows, trainer.generated = [], []
    trainer.train()
    steps = trainer.state.log_history[:-1]
    return {"rows": trainer.rows, "generated": trainer.generated, "steps": steps}


def with_vllm(mode, env=envs.flaky_adder, **settings):
    import vllm_stand_in

    engine, more = vllm_stand_in.install(MODEL, mode)
    return train(Bridge(env), temperature=0.8, **more, **settings) | {"batches": engine.batches}


def two_processes():
    """Groups of four are split between them, and one has more calls to make than the other."""
    if "RANK" not in os.environ:
        ranks = [{"RANK": n, "LOCAL_RANK": n, "WORLD_SIZE": "2"} for n in "01"]
        command = [sys.executable, __file__, MODEL, "two_processes"]
        local = {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
        running = [
            subprocess.Popen(command, env=os.environ | local | rank, stdout=subprocess.PIPE)
            for rank in ranks
        ]
        printed = [process.communicate()[0].splitlines()[-1] for process in running]
        return [json.loads(line)["two_processes"] for line in printed]
    rank = int(os.environ["RANK"])
    meeting = f"file://{os.path.abspath('meeting')}"  # noqa: PTH100 (a file, so that no port opens)
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    env = envs.flaky_adder if rank else envs.flaky_brief
    return with_vllm("server", env, per_device_train_batch_size=2)


CASES = {
    "tools": lambda: train(Bridge(envs.flaky_adder)),
    "program": lambda: train(Bridge(envs.program), max_steps=1, per_device_train_batch_size=4),
    "short": lambda: train(Bridge(envs.flaky_adder), max_steps=1, max_completion_length=40),
    "server": lambda: with_vllm("server"),
    "colocate": lambda: with_vllm("colocate"),
    "two_processes": two_processes,
    "single_turn": lambda: train(SingleTurn(envs.flaky_brief, TOKENIZER), max_completion_length=4),
}

if __name__ == "__main__":
    results = {}
    for case in sys.argv[2:]:
        try:
            results[case] = CASES[case]()
        except envs.pg.InputError as error:
            results[case] = str(error)
    print(json.dumps(results))
