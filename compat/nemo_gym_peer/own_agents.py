"""Run rows through Gym's own agent, model and resources server apps, all in this one process.

Runs in Gym's environment. Its launcher is not used, and Ray cannot be imported.
"""

import asyncio
import json
import os
import runpy
import sys
from pathlib import Path

sys.modules["ray"] = None

import uvicorn  # noqa: E402
from nemo_gym import PARENT_DIR, global_config, server_utils  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

KINDS = ("resources_servers", "responses_api_agents", "responses_api_models")


def build(config, instance, kind):
    """The app, as the server's `run_webserver` would make it."""
    ((implementation, settings),) = config[instance][kind].items()
    folder, found = PARENT_DIR / kind / implementation, []
    os.chdir(folder)
    os.environ["NEMO_GYM_CONFIG_PATH"] = instance
    server_utils.SimpleServer.run_webserver = classmethod(found.append)
    runpy.run_path(str(folder / settings.entrypoint), run_name="__main__")
    (cls,) = found
    head = server_utils.ServerClient.load_head_server_config()
    client = server_utils.ServerClient(head_server_config=head, global_config_dict=config)
    app = cls(config=cls.load_config_from_global_config(), server_client=client).setup_webserver()
    return uvicorn.Server(uvicorn.Config(app, "127.0.0.1", settings.port, access_log=False)), client


async def collect(config, rows_by_agent):
    instances = [(name, value) for name, value in config.items() if OmegaConf.is_dict(value)]
    built = [build(config, name, kind) for name, of in instances for kind in KINDS if kind in of]
    serving = [asyncio.create_task(server.serve()) for server, _ in built]
    while not all(server.started for server, _ in built):
        assert not any(task.done() for task in serving)
        await asyncio.sleep(0.1)
    rewards = {agent: [] for agent in rows_by_agent}
    for agent, rows in rows_by_agent.items():
        for row in rows:
            response = await built[0][1].post(agent, "/run", json=row)
            # An error's text stands in for its reward, and so fails only that server's test.
            found = await response.json() if response.ok else {"reward": await response.text()}
            masked = (found.get("instance_config") or {}).get("mask_sample")
            rewards[agent].append(None if masked else found["reward"])
    return rewards


if __name__ == "__main__":
    job, out = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    options = global_config.GlobalConfigDictParserConfig(
        initial_global_config_dict=OmegaConf.create(job["config"]),
        skip_load_from_cli=True,
        skip_load_from_dotenv=True,
    )
    config = global_config.get_global_config_dict(options)
    out.write_text(
        json.dumps(asyncio.new_event_loop().run_until_complete(collect(config, job["rows"])))
    )
    os._exit(0)
