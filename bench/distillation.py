"""On-policy distillation lowers held-out KL to the teacher: `python -m bench.distillation`.

The KL is exact, over the whole vocabulary, at each token of the student's own replies to prompts on
topics that it never trained on. transformers computes it, not the trainer.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers import AutoModelForCausalLM

import pentagym as pg
from bench.table import HEADER, Row

FORMS = ["Explain {} briefly.", "Tell me a fact about {}.", "Why do people care about {}?"]
FORMS += ["Write one sentence on {}."]
TOPICS = """rain, chess, bread, volcanoes, bicycles, sleep, jazz, bees, taxes, the moon, rivers,
tea, football, libraries, vaccines, deserts, trains, poetry, salt, elections, whales, maps, glass,
forests, passwords, cheese, bridges, winter, gravity, museums, rice, dogs, clocks, islands, radio,
gardens, steel, dreams, money, coral, coffee, earthquakes, pianos, wind, owls, paper, tennis, stars,
batteries, history""".replace("\n", " ").split(", ")
HELD_OUT_TOPICS = 10
MAX_TOKENS = 24


def prompts(topics: list[str]) -> list[str]:
    return [form.format(topic) for topic in topics for form in FORMS]


@torch.no_grad()
def held_out_kl(env: pg.Environment, student: str, teacher: str, out: Path) -> list[float]:
    """KL(student || teacher) for each held-out prompt, in nats a token."""
    pg.evaluate(env, student, out=out, temperature=1.0, max_tokens=MAX_TOKENS)
    load = AutoModelForCausalLM.from_pretrained
    models, found = [load(name, dtype=torch.float32) for name in (student, teacher)], []
    for rollout in sorted(pg.read_rollouts(out), key=lambda rollout: rollout.task.id):
        tokens = rollout.turns[0].tokens
        ids = torch.tensor([tokens.prompt_ids + tokens.sampled_ids[:-1]])
        own, taught = (
            model(ids, logits_to_keep=len(tokens.sampled_ids)).logits[0].log_softmax(-1)
            for model in models
        )
        found.append((own.exp() * (own - taught)).sum(-1).mean().item())
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=3e-4)
    args = parser.parse_args()
    env = pg.Environment(
        prompts(TOPICS[HELD_OUT_TOPICS:]),
        eval_tasks=prompts(TOPICS[:HELD_OUT_TOPICS]),
        harness=pg.ToolLoop([], system="Be helpful."),
        reward=lambda rollout: 0.0,  # so whatever is learned comes from the teacher
    )
    shape = {"tasks_per_step": 8, "samples": 2, "max_tokens": MAX_TOKENS, "eval_limit": 1}
    with tempfile.TemporaryDirectory() as folder:
        before = held_out_kl(env, args.student, args.teacher, Path(folder, "before"))
        started, options = time.perf_counter(), {"steps": args.steps, "lr": args.lr} | shape
        run = pg.train(env, args.student, teacher=args.teacher, out=Path(folder, "run"), **options)
        seconds = time.perf_counter() - started
        after = held_out_kl(env, run.model, args.teacher, Path(folder, "after"))
    falls = [a - b for a, b in zip(before, after, strict=True)]
    fall, error = fmean(falls), stdev(falls) / len(falls) ** 0.5
    met = fall > 2 * error
    print(HEADER)
    print(Row("held-out KL to the teacher, before", f"{fmean(before):.3f} nats a token"))
    print(Row(f"after {args.steps} steps ({seconds:.0f} s)", f"{fmean(after):.3f} nats a token"))
    print(
        Row(f"fall, over {len(falls)} prompts", f"{fall:.3f} ± {error:.3f}", "over 2 errors", met)
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
