"""Train on any environment with verl: an agent loop, its YAML, and the data set.

See docs/trainers.md. Only running the loop needs verl.
"""

import asyncio
import importlib
import json
import re
import shlex
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pentagym.bridges.packaged import Packaged, refuse_secrets
from pentagym.bridges.trainers.catalog import KEY, Catalog, Split, key_of, shown, split_of, storable
from pentagym.bridges.trainers.playing import Player, cause, cut_short
from pentagym.bridges.trainers.rows import Generated, Room, Row, RowSampler, renderer_for
from pentagym.bridges.trainers.versions import check_version
from pentagym.core import defaults
from pentagym.core.errors import InputError, ModelFailure, RunError, require
from pentagym.core.limits import Limits
from pentagym.core.rollout import Rollout
from pentagym.core.shares import share_of
from pentagym.core.task import Task
from pentagym.loading import load_environment
from pentagym.models.rendering import Renderer
from pentagym.models.token_model import TokenModel
from pentagym.reward.group import needs_group
from pentagym.rollout.files import atomic_folder

__all__ = ["AgentLoop", "write"]

_AGENT_LOOP = "verl.experimental.agent_loop.agent_loop"
_ATTEMPTS = 3
_YAML = """\
- name: pentagym
  _target_: pentagym.bridges.verl.AgentLoop
  environment: '{environment}'
  concurrency: {concurrency}  # rollouts at once, in each agent loop worker
  limits: {{}}  # as for pg.Limits, such as {{rollout_timeout: 600}}
"""


def write(
    address: str | Path, arguments: Mapping[str, Any] | None = None, out: str | Path | None = None
) -> Packaged:
    """Write `train.parquet`, `agent_loop.yaml`, and `eval.parquet` if there are held-out tasks."""
    folder = Path(out or "verl-data").expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already there. Remove it, or name another folder.")
    environment = _describe(address, arguments or {})
    catalog = _load(environment)
    refuse_secrets(address, arguments or {})
    splits: dict[Split, list[Task]] = {"train": catalog.tasks("train")}
    if catalog.env.eval_tasks is not None:
        splits["eval"] = catalog.tasks("eval")
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    with atomic_folder(folder) as draft:
        draft.mkdir(parents=True)
        for split, tasks in splits.items():
            rows = [_row(index, task, split) for index, task in enumerate(tasks)]
            parquet.write_table(arrow.Table.from_pylist(rows), draft / f"{split}.parquet")
        quoted = environment.replace("'", "''")
        text = _YAML.format(environment=quoted, concurrency=defaults.TRAIN_CONCURRENCY)
        (draft / "agent_loop.yaml").write_text(text, encoding="ascii")
    return Packaged(str(folder), sum(map(len, splits.values())), _command(folder, "eval" in splits))


class AgentLoop:
    """verl makes one for each rollout, from `agent_loop.yaml`.

    It has AgentLoopBase's interface but not its constructor, which sets up verl's own renderer.
    """

    def __init__(
        self,
        *,
        environment: str,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        concurrency: int | None = None,
        limits: Mapping[str, float] | None = None,
        **_: Any,
    ) -> None:
        config = trainer_config.config
        options = config.data.get("apply_chat_template_kwargs") or {}
        self._worker = _worker(environment, concurrency, Limits(**limits or {}))
        self._renderer = _renderer(tokenizer, json.dumps(dict(options)))
        self._server, self._id = server_manager, uuid.uuid4().hex  # one id keeps to one server
        self._steps: list[int] = []
        rollout = config.actor_rollout_ref.rollout
        prompt, response = rollout.prompt_length, rollout.response_length
        context = rollout.max_model_len or prompt + response
        self._room = Room(context, prompt, response, "data.max_prompt_length")

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        key: Any = (row.get("extra_info") or {}).get(KEY)
        task, phase = self._worker.catalog.find(key), split_of(key)
        # Only the V1 trainer's worker numbers its sessions, and only it can do without one.
        if "session_id" in row:
            rollout = Rollout(task, int(row["session_id"]), phase=phase)
            return await self._in_group(row["uid"], rollout, sampling_params)
        for _ in range(_ATTEMPTS):
            rollout = Rollout(task, phase=phase)
            if tokens := await self._play(rollout, sampling_params):
                return self._output(rollout, tokens)
        raise RunError(
            f"Task {task.id} failed {_ATTEMPTS} times, and this trainer could only count that as "
            f"0. With trainer.use_v1=True it would be left out. {cause(rollout)}"
        )

    async def _in_group(self, uid: str, rollout: Rollout, params: dict[str, Any]) -> Any:
        """verl gives a lone sample a baseline of 0, as if the failures had scored that.

        A prompt's sessions start together in one worker, so all have joined when the first plays.
        """
        group = self._worker.groups.setdefault(uid, [])
        group.append(own := asyncio.create_task(self._play(rollout, params)))
        try:
            tokens = await own
            await asyncio.wait(group)
        finally:
            self._worker.groups.pop(uid, None)
        scored = sum(not (t.cancelled() or t.exception() or t.result() is None) for t in group)
        if scored >= (min(2, len(group)) if rollout.phase == "train" else 1):
            return self._output(rollout, tokens) if tokens else []
        if own is not group[0]:
            return []
        # Only an error has verl mark the group as failed, which its filter and its refill need.
        raise RunError(
            f"Task {rollout.task.id} is left out: {scored} of {len(group)} rollouts were scored."
        )

    async def _play(self, rollout: Rollout, params: dict[str, Any]) -> Row | None:
        """None if the rollout failed."""
        stops = sorted({*self._renderer.stop_ids, *(params.get("stop_token_ids") or ())})

        async def generate(prompt: list[int], limit: int) -> Generated:
            asked = params | {"max_tokens": limit, "stop_token_ids": stops}
            got = await self._server.generate(self._id, prompt_ids=prompt, sampling_params=asked)
            if got.stop_reason in ("abort", "aborted"):
                raise ModelFailure("verl's server aborted the request.")
            steps = (got.extra_fields.get(f"{end}_global_steps") for end in ("min", "max"))
            self._steps += [step for step in steps if step is not None]
            return list(got.token_ids), list(got.log_probs or ())

        self._steps.clear()
        sampler = RowSampler(generate, self._room, rollout.task)
        async with self._worker.slots:
            await self._worker.player.play(rollout, TokenModel("verl", self._renderer, sampler))
        return None if rollout.status.failed else sampler.row()

    def _output(self, rollout: Rollout, row: Row) -> Any:
        verl = importlib.import_module(_AGENT_LOOP)
        return verl.AgentLoopOutput(
            prompt_ids=row.prompt_ids,
            response_ids=row.response_ids,
            response_mask=row.mask,
            response_logprobs=row.logprobs,
            reward_score=rollout.reward,
            num_turns=2 * len(rollout.turns),  # verl counts both sides
            metrics=verl.AgentLoopMetrics(),
            extra_fields={
                "reward_extra_info": {"cut_short": float(cut_short(rollout))},
                # The V1 trainer measures staleness by these, and fails without them.
                "min_global_steps": min(self._steps, default=None),
                "max_global_steps": max(self._steps, default=None),
            },
        )


class _Worker:
    """What the rollouts of one process share."""

    def __init__(self, environment: str, concurrency: int | None, limits: Limits) -> None:
        check_version("verl")
        self.catalog = _load(environment)
        self.player = Player(self.catalog.env, limits, concurrency)
        self.slots = asyncio.Semaphore(self.player.concurrency)
        self.groups: dict[str, list[asyncio.Task[Row | None]]] = {}


_worker = cache(_Worker)


@cache
def _renderer(tokenizer: Any, options: str) -> Renderer:
    from transformers import GenerationConfig

    ends = None  # the server stops at these too, and such a reply is whole
    if tokenizer.name_or_path:
        with suppress(OSError):  # not every model has a generation config
            ends = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    stop_ids = [ends] if isinstance(ends, int) else ends or []
    return renderer_for(tokenizer, stop_ids, json.loads(options))


def _describe(address: str | Path, arguments: Mapping[str, Any]) -> str:
    """How a worker, whatever its working directory, loads the environment."""
    if not isinstance(address, str | Path):
        raise InputError("verl's workers load the environment themselves, so give its address.")
    file, colon, name = str(address).rpartition(":")
    if Path(address).suffix == ".py" and Path(address).is_file():
        address = Path(address).resolve()
    elif file.endswith(".py") and Path(file).is_file():
        address = f"{Path(file).resolve()}{colon}{name}"
    try:
        text = json.dumps({"address": str(address), "arguments": dict(arguments)})
    except TypeError as error:
        raise InputError(f"The arguments go into a file, so must be JSON: {error}.") from None
    return text.replace("$", "\\u0024")  # OmegaConf would evaluate ${...}


def _load(environment: str) -> Catalog:
    spec = json.loads(environment)
    env = load_environment(spec["address"], **spec["arguments"])
    if needs_group(env.reward):
        raise InputError(
            "This reward compares a task's samples with each other, but verl runs and scores each "
            "by itself. Use a reward of one rollout, or train with TRL or `pentagym train`."
        )
    return Catalog(env)


def _row(index: int, task: Task, split: Split) -> dict[str, Any]:
    return {
        "data_source": share_of(task).name or "pentagym",  # verl validates each on its own
        "agent_name": "pentagym",
        "prompt": shown(task.messages),
        # verl's logs read this column. The reward is the environment's.
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"index": index, "task_id": storable(task.id), KEY: key_of(task, split)},
    }


def _command(folder: Path, held_out: bool) -> str:
    paths = {
        "data.train_files": "train.parquet",
        "data.val_files": "eval.parquet" if held_out else "train.parquet",  # verl insists on one
        "actor_rollout_ref.rollout.agent.agent_loop_config_path": "agent_loop.yaml",
    }
    words = ["python", "-m", "verl.trainer.main_ppo", "algorithm.adv_estimator=grpo"]
    words += [f"{key}={_hydra_text(str(folder / name))}" for key, name in paths.items()]
    words += [] if held_out else ["trainer.val_before_train=False", "trainer.test_freq=-1"]
    return shlex.join([*words, "actor_rollout_ref.rollout.n=8"])


def _hydra_text(text: str) -> str:
    if re.fullmatch(r"[\w/.-]+", text, re.ASCII):
        return text
    return '"' + text.replace('"', '\\"').replace("${", "\\${") + '"'
