"""Runs in the verl environment: verl's real data set and workers, on a real local sampler.

python verl_probe.py COMMAND..., each a training command as the example prints it. Ray never starts.
"""

import asyncio
import json
import shlex
import sys
from itertools import count

import hydra
import numpy as np
import ray
import transfer_queue
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput

import pentagym as pg
from pentagym.models.local.model import LocalSampler
from pentagym.models.local.policy import load_policy
from pentagym.models.protocols import Sampling


class Server:
    """In the place of verl's client of vLLM or SGLang."""

    def __init__(self, model):
        self.sampler, self.seeds, self.calls = LocalSampler(load_policy(model)), count(), []

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        params = sampling_params
        sampling = Sampling(params["max_tokens"], params["temperature"], next(self.seeds))
        got = await self.sampler.sample(prompt_ids, sampling, frozenset(params["stop_token_ids"]))
        self.calls.append([request_id, prompt_ids, got.ids, got.logprobs])
        steps = {"min_global_steps": 7, "max_global_steps": 7}
        return TokenOutput(
            token_ids=got.ids, log_probs=got.logprobs, stop_reason="completed", extra_fields=steps
        )


def set_up(command, worker_class):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", shlex.split(command)[3:])
    server = Server(config.actor_rollout_ref.model.path)
    worker = worker_class(config, server)
    data = RLHFDataset(config.data.train_files, worker.tokenizer, config.data)
    held_out = RLHFDataset(config.data.val_files, worker.tokenizer, config.data)
    rows = collate_fn([data[0], held_out[1]])
    return worker, server, rows | {"uid": np.array(["a", "b"], dtype=object)}


async def legacy(command):
    worker, server, rows = set_up(command, AgentLoopWorker)
    try:
        output = await worker.generate_sequences(DataProto.from_single_dict(rows).repeat(4))
    except (pg.InputError, pg.RunError) as error:
        return str(error)
    tensors = {name: tensor.tolist() for name, tensor in output.batch.items()}
    return tensors | {"calls": server.calls}


async def v1(command):
    """The default trainer's worker as a plain object. What it would put in its queue is kept."""
    rows_put, statuses = {}, {}

    async def put_status(key, partition_id, tag):
        statuses[key] = tag["status"]

    async def put_rows(keys, fields, tags, partition_id):
        rows_put[keys[0]] = tags[0] | {"reward": float(fields["rm_scores"][0].sum())}

    transfer_queue.init = lambda: None
    transfer_queue.async_kv_put, transfer_queue.async_kv_batch_put = put_status, put_rows
    worker, _, rows = set_up(command, AgentLoopWorkerTQ.__ray_actor_class__)
    batch = tensordict_utils.get_tensordict(rows)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 7)
    await worker.generate_sequences(batch)
    await asyncio.gather(*worker.background_tasks)
    return {"rows": rows_put, "statuses": statuses}


async def main(steady, flaky):
    return {
        "legacy": await legacy(steady),
        "short": await legacy(f"{steady} data.max_response_length=40"),
        "long_prompt": await legacy(f"{steady} data.max_prompt_length=50"),
        "v1": await v1(f"{flaky} actor_rollout_ref.rollout.n=3"),
        "lone": await v1(f"{flaky} actor_rollout_ref.rollout.n=2"),
        "ray_started": ray.is_initialized(),
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
