"""`pentagym train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import pentagym as pg
from pentagym.cli import console, options
from pentagym.cli.console import show, table, working
from pentagym.core import defaults

if TYPE_CHECKING:
    from pentagym.trainer import TrainResult

_LR_HELP = f"Learning rate. [default: {defaults.LORA_LR:g}, or {defaults.FULL_LR:g} with --full]"

Algorithm = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="grpo, dr-grpo, dapo, rloo, gspo, cispo or distillation. "
        "[default: grpo, or distillation with --teacher]",
    ),
]
Advantage = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="Your own advantage function.")
]
Loss = Annotated[str | None, Option(metavar="FILE.py:NAME", help="Your own loss function.")]
Kl = Annotated[float, Option(metavar="X", help="Weight of the KL to the starting model.")]
Entropy = Annotated[float, Option(metavar="X", help="Weight of the entropy bonus.")]
Teacher = Annotated[
    str | None, Option(metavar="NAME", help="Distil this local model, with the same tokenizer.")
]
RetireAfter = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Retire a task once every sample has solved it N times in a row; 0 for never. "
        f"[default: {defaults.RETIRE_AFTER}, or 0 with --teacher]",
    ),
]
EvalEvery = Annotated[
    int | None, Option(metavar="N", help="Evaluate every N steps, and keep the best in best/.")
]
MaxMinutes = Annotated[
    float | None, Option(metavar="M", help="Begin no step after this long; save and evaluate.")
]
Log = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Also log to tensorboard or wandb. Repeatable."),
]
Overlap = Annotated[bool, Option("--overlap", help="Go on sampling while the weights are updated.")]
MaxStaleness = Annotated[
    int | None,
    Option(
        metavar="N",
        help="With --overlap: updates that a rollout may lag by. "
        f"[default: {defaults.MAX_STALENESS}]",
    ),
]
Servers = Annotated[
    list[str] | None,
    Option(metavar="URL", help="Sample on this vLLM or SGLang server. Repeat it for replicas."),
]
CallTimeout = Annotated[
    float, Option(metavar="SECONDS", help="Time limit for a server's reply, and for its restart.")
]


def train_command(
    env: options.Env,
    model: options.Model,
    out: options.Out = None,
    arg: options.EnvArguments = None,
    harness: options.Harness = None,
    tasks: options.TaskFile = None,
    column: options.Columns = None,
    steps: Annotated[
        int, Option(metavar="N", help="Updates in all. Raise it to extend a run.")
    ] = defaults.STEPS,
    tasks_per_step: options.TasksPerStep = defaults.TASKS_PER_STEP,
    samples: options.Samples = defaults.SAMPLES,
    max_tokens: options.MaxTokens = None,
    temperature: Annotated[float, Option(metavar="T", help="For sampling.")] = 1.0,
    lr: Annotated[float | None, Option(metavar="RATE", help=_LR_HELP)] = None,
    lora_rank: options.LoraRank = defaults.LORA_RANK,
    full: options.Full = False,
    seed: options.Seed = 0,
    algorithm: Algorithm = None,
    advantage: Advantage = None,
    loss: Loss = None,
    kl: Kl = 0.0,
    entropy: Entropy = 0.0,
    teacher: Teacher = None,
    retire_after: RetireAfter = None,
    eval_limit: options.EvalLimit = None,
    eval_every: EvalEvery = None,
    max_minutes: MaxMinutes = None,
    log: Log = None,
    overlap: Overlap = False,
    max_staleness: MaxStaleness = None,
    base_url: Servers = None,
    api_key_env: options.ApiKeyEnv = None,
    ray: options.Ray = None,
    concurrency: options.Concurrency = defaults.TRAIN_CONCURRENCY,
    call_timeout: CallTimeout = defaults.CALL_TIMEOUT,
    tool_timeout: options.ToolTimeout = defaults.TOOL_TIMEOUT,
    reward_timeout: options.RewardTimeout = defaults.REWARD_TIMEOUT,
    rollout_timeout: options.RolloutTimeout = defaults.ROLLOUT_TIMEOUT,
    max_failures: options.MaxFailures = defaults.MAX_FAILURES,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
) -> None:
    """Train a model with reinforcement learning.

    \b
    Examples:
      pentagym train env.py --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/first
      pentagym train env.py --model Qwen/Qwen3-8B --base-url http://localhost:8000 --overlap
    """
    with working(as_json):
        result = pg.train(
            options.environment(env, arg, harness),
            model,
            out=out,
            tasks=options.task_file(tasks, column),
            steps=steps,
            tasks_per_step=tasks_per_step,
            samples=samples,
            max_tokens=max_tokens,
            temperature=temperature,
            lr=lr,
            lora_rank=lora_rank,
            full=full,
            seed=seed,
            algorithm=algorithm,
            advantage=advantage,
            loss=loss,
            kl=kl,
            entropy=entropy,
            teacher=teacher,
            retire_after=retire_after,
            eval_limit=eval_limit,
            eval_every=eval_every,
            max_minutes=max_minutes,
            log=log or (),
            overlap=overlap,
            max_staleness=max_staleness,
            base_url=base_url,
            api_key=options.api_key(api_key_env),
            ray=options.ray(ray),
            concurrency=concurrency,
            limits=pg.Limits(
                call_timeout=call_timeout,
                tool_timeout=tool_timeout,
                reward_timeout=reward_timeout,
                rollout_timeout=rollout_timeout,
                max_failures=max_failures,
            ),
        )
    again = console.environment(env, arg, harness, unsafe_host)
    if result.reward_before is None and not result.failed_before:  # there are no held-out tasks
        again += console.tasks(tasks, column)
    elif eval_limit is not None:
        again += ["--limit", str(eval_limit)]
    again += [] if max_tokens is None else ["--max-tokens", str(max_tokens)]
    # Greedy, like the figures above it, which a sampled reward can be far below.
    then = console.command("eval", *again, "--model", result.model, "--temperature", "0")
    show(result, _text(result), as_json, then=then)


def _text(result: "TrainResult") -> str:
    rows = {
        "Held-out reward before": _reward(result.reward_before, result.failed_before),
        "Held-out reward after": _reward(result.reward_after, result.failed_after),
        **{
            f"  {name}": f"{_reward(part['reward_before'], part['failed_before'])} to "
            + _reward(part["reward_after"], part["failed_after"])
            for name, part in result.environments.items()
        },
        **({"Stopped": f"after step {result.steps}: {result.stopped}"} if result.stopped else {}),
        **({"Best checkpoint": _best(result.best)} if result.best else {}),
        "Model": _model(result),
    }
    return table(rows)


def _model(result: "TrainResult") -> str:
    if result.best is None or result.best["model"] != result.model:
        return result.model
    step = result.best["step"]
    better = f"the one after step {step}" if step else "the one that training began with"
    last = Path(result.out) / "model"
    return f"{result.model}\nThis is {better}. The last one, in {last}, did worse."


def _best(best: dict[str, Any]) -> str:
    return (
        f"{_reward(best['reward'], best['failed'])} after step {best['step']}, in {best['model']}\n"
        "It was chosen on these tasks, so expect less on new ones."
    )


def _reward(reward: float | None, failed: int) -> str:
    if reward is None and not failed:
        return "not measured: the environment has no eval_tasks"
    return f"{'none' if reward is None else format(reward, '.3f')} ({failed} failed)"
