"""`export ENV --format verl`: the data set, and the YAML that names the agent loop."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pentagym.analysis.export.folders import new_folder
from pentagym.bridges.packaged import Packaged, refuse_secrets
from pentagym.bridges.tasks import KEY, Split, splits_of
from pentagym.bridges.trainers.dataset import key_of, text_messages, valid_utf8
from pentagym.bridges.verl import recipe
from pentagym.core import defaults
from pentagym.core.errors import require
from pentagym.core.task import Task, share_of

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
    environment = recipe.describe(address, arguments or {})
    catalog = recipe.load(environment)
    refuse_secrets(address, arguments or {})
    splits = {split: catalog.tasks(split) for split in splits_of(catalog.env)}
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    with new_folder(folder) as draft:
        for split, tasks in splits.items():
            rows = [_row(index, task, split) for index, task in enumerate(tasks)]
            parquet.write_table(arrow.Table.from_pylist(rows), draft / f"{split}.parquet")
        quoted = environment.replace("'", "''")
        text = _YAML.format(environment=quoted, concurrency=defaults.TRAIN_CONCURRENCY)
        (draft / "agent_loop.yaml").write_text(text, encoding="ascii")
    count = sum(len({task.id for task in tasks}) for tasks in splits.values())  # without repeats
    return Packaged(str(folder), count, _command(folder, "eval" in splits))


def _row(index: int, task: Task, split: Split) -> dict[str, Any]:
    return {
        "data_source": share_of(task).name or "pentagym",  # verl validates each on its own
        "agent_name": "pentagym",
        "prompt": text_messages(task.messages),
        # verl's logs read this column. The reward is the environment's.
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"index": index, "task_id": valid_utf8(task.id), KEY: key_of(task, split)},
    }


def _command(folder: Path, held_out: bool) -> str:
    paths = {
        "data.train_files": "train.parquet",
        "data.val_files": "eval.parquet" if held_out else "train.parquet",  # verl insists on one
        "actor_rollout_ref.rollout.agent.agent_loop_config_path": "agent_loop.yaml",
    }
    argv = ["python", "-m", "verl.trainer.main_ppo", "algorithm.adv_estimator=grpo"]
    argv += [f"{key}={_hydra_value(str(folder / name))}" for key, name in paths.items()]
    argv += [] if held_out else ["trainer.val_before_train=False", "trainer.test_freq=-1"]
    return shlex.join([*argv, "actor_rollout_ref.rollout.n=8"])


def _hydra_value(text: str) -> str:
    if re.fullmatch(r"[\w/.-]+", text, re.ASCII):
        return text
    return '"' + text.replace('"', '\\"').replace("${", "\\${") + '"'
