"""Pentagym's side: `python -m bench.sft.with_pentagym LOGS COUNT ROWS`.

It writes its token ids to ROWS, so that TRL is given exactly the same ones.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import pentagym as pg
from bench.training import workload
from pentagym.core.settings import SftSettings
from pentagym.trainer.algorithms import CrossEntropy
from pentagym.trainer.backend import open_backend
from pentagym.trainer.sequences import Demonstrations, input_tokens, trained_tokens


def main(logs: str, count: int, rows: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        pg.import_traces(logs, out=out)
        rollouts = Random(0).sample(list(pg.read_rollouts(out)), count)
    backend = open_backend(workload.MODEL, SftSettings(lora_rank=workload.LORA_RANK))
    sequences = Demonstrations(rollouts, backend.renderer, backend.context).sequences(range(count))
    rows.write_text(json.dumps([{"ids": s.ids, "trained": s.trained} for s in sequences]))
    started = time.perf_counter()
    update = asyncio.run(backend.update(sequences, CrossEntropy(), workload.LR))
    seconds = time.perf_counter() - started
    result = {"loss": update.loss, "gradient_norm": update.gradient_norm, "seconds": seconds}
    result["tokens"] = sum(len(s.ids) for s in sequences)
    result["longest"] = max(len(s.ids) for s in sequences)
    result["tokens_trained"], result["tokens_computed"] = trained_tokens(sequences), update.computed
    result["tokens_saved"] = input_tokens(sequences) - update.computed
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
