"""Pentagym's side: `python -m bench.sft.with_pentagym LOGS COUNT ROWS`.

It writes its token ids to ROWS, so that TRL is given exactly the same ones.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import pentagym as pg
from bench.training import workload
from pentagym.models.local.chat import LocalModel
from pentagym.models.local.policy import TORCH_THREAD
from pentagym.trainer.demonstrations import Demonstrations
from pentagym.trainer.learner import Learner


def main(logs: str, count: int, rows: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        pg.import_traces(logs, out=out)
        rollouts = Random(0).sample(list(pg.read_rollouts(out)), count)
    model = LocalModel(workload.MODEL, lora_rank=workload.LORA_RANK)
    sequences = Demonstrations(rollouts, model.renderer, model.policy.context).sequences(
        range(count)
    )
    rows.write_text(json.dumps([{"ids": s.ids, "trained": s.trained} for s in sequences]))
    learner, started = Learner(model.policy, workload.LR), time.perf_counter()
    update = TORCH_THREAD.submit(learner.imitate, sequences).result()
    seconds = time.perf_counter() - started
    print(json.dumps(update | {"seconds": seconds, "tokens": sum(len(s.ids) for s in sequences)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
