"""Pentagym's side: `python -m bench.sft.with_pentagym LOGS COUNT ROWS`.

It writes its token ids to ROWS, so that TRL is given exactly the same ones.
"""

import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from random import Random

import pentagym as pg
from bench.training import workload
from pentagym.models.local.model import LocalModel
from pentagym.models.local.policy import TORCH_THREAD
from pentagym.trainer.demonstrations import Demonstrations
from pentagym.trainer.local.learner import Learner
from pentagym.trainer.local.objectives import Likelihood

LONGEST = 6000  # with longer conversations, TRL can run out of 24 GB


def main(logs: str, count: int, rows: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        pg.import_traces(logs, out=out)
        rollouts = list(pg.read_rollouts(out))
    Random(0).shuffle(rollouts)
    model = LocalModel(workload.MODEL, lora_rank=workload.LORA_RANK)
    shown = (Demonstrations([r], model.renderer, model.policy.context) for r in rollouts)
    whole = (each.sequences([0])[0] for each in shown if not each.left_out)
    sequences = list(islice((s for s in whole if len(s.ids) <= LONGEST), count))
    rows.write_text(json.dumps([{"ids": s.ids, "trained": s.trained} for s in sequences]))
    learner, started = Learner(model.policy, workload.LR), time.perf_counter()
    update = TORCH_THREAD.submit(learner.imitate, Likelihood(sequences)).result()
    seconds = time.perf_counter() - started
    print(json.dumps(update | {"seconds": seconds, "tokens": sum(len(s.ids) for s in sequences)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
