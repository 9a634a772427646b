"""Runs in verifiers' environment, and makes the calls that prime-rl's orchestrator makes.

Arguments: a prime-rl config, the engine's URL, a tokenizer's folder, and the file to write.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
import tomllib
from pathlib import Path

import verifiers.v1 as vf
from renderers import Qwen3RendererConfig
from verifiers.v1.serve import EnvClient, env_config_data, serve_env


async def collect(source, env, address, url, tokenizer):
    server = EnvClient(address=address)
    await server.wait_for_server_startup(timeout=600)
    client = vf.TrainClientConfig(
        base_url=url,
        api_key_var="SCRIPTED_KEY",
        renderer=Qwen3RendererConfig(),
        renderer_model_name=tokenizer,
    )
    sampling = vf.SamplingConfig(temperature=1.0, top_p=1.0, logprobs=True, **source["sampling"])
    results = {}
    for task in vf.load_taskset(env.taskset):
        data = task.data.model_dump(mode="json")
        episode = await server.run(task_data=data, client=client, model="m", sampling=sampling)
        (trace,) = episode.traces
        results[task.data.id] = {
            "ok": episode.ok and not trace.has_error,
            "error": trace.last_error and trace.last_error.message,
            "rewards": {name: r and r.value for name, r in trace.rewards.items()},
            "status": trace.info.get("pentagym", {}).get("status"),
            "branches": [[b.token_ids, b.sampled_mask, b.logprobs] for b in trace.branches],
        }
    await server.close()
    return results


def main(config, url, tokenizer, out):
    (source,) = tomllib.loads(Path(config).read_text())["orchestrator"]["train"]["source"]
    # As a user might add. The environment's own limit is 4.
    env = vf.resolve_env_config(source["env"] | {"agent": {"max_turns": 3}})
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    settings = vf.pool_serve_kwargs(vf.ServeConfig().pool)
    settings |= {"address": address, "config_data": env_config_data(env)}
    server = multiprocessing.get_context("fork").Process(target=serve_env, kwargs=settings)
    server.start()
    try:
        results = asyncio.run(collect(source, env, address, url, tokenizer))
    finally:
        server.terminate()
        server.join()
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
