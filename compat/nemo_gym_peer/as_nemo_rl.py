"""Start NeMo Gym and collect rollouts by the calls that NeMo RL 0.6 makes, then keep Gym running.

Runs in Gym's environment. NeMo RL itself needs GPUs. Unlike it, this listens on loopback only.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import ray
from nemo_gym.cli import GlobalConfigDictParserConfig, RunHelper
from nemo_gym.rollout_collection import RolloutCollectionHelper
from nemo_gym.server_utils import BaseServerConfig
from omegaconf import DictConfig, OmegaConf


def start(config, job):
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
    settings = OmegaConf.to_container(config.env.nemo_gym) | job["settings"]
    settings["config_paths"] += job["more_configs"]
    settings["ray_head_node_address"] = ray.get_runtime_context().gcs_address
    helper = RunHelper()
    helper.start(
        global_config_dict_parser_config=GlobalConfigDictParserConfig(
            dotenv_path=Path("nemo_gym_env.yaml").absolute(),
            initial_global_config_dict=DictConfig(settings),
            skip_load_from_cli=True,
        )
    )
    return helper


async def collect(config, job):
    lines = Path(config.data.train.data_path).read_text().splitlines()
    rows = [json.loads(line) for line in lines for _ in range(job["generations"])]
    for index, row in enumerate(rows):
        row["responses_create_params"] |= job["sampling"]
        row["_rowidx"] = index
    head = BaseServerConfig(**job["settings"]["head_server"])
    pending = RolloutCollectionHelper().run_examples(examples=rows, head_server_config=head)
    finished = sorted([await one for one in pending], key=lambda pair: pair[0]["_rowidx"])
    return [result for _, result in finished]


if __name__ == "__main__":
    config, job = OmegaConf.load(sys.argv[1]), json.loads(sys.argv[2])
    sys.argv[1:] = []
    helper = start(config, job)
    try:
        Path("results.tmp").write_text(json.dumps(asyncio.run(collect(config, job))))
        Path("results.tmp").rename("results.json")
        time.sleep(3600)
    finally:
        helper.shutdown()
