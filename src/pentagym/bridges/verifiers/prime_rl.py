"""The config with which prime-rl trains on an exported environment."""

from pentagym.bridges.packaged import toml_value
from pentagym.core import defaults
from pentagym.core.shares import Share
from pentagym.environment import Environment

_HEAD = f"""\
# Install this package beside prime-rl, and run: uv run --no-sync rl @ prime-rl.toml
max_steps = {defaults.STEPS}
seq_len = 8192

# prime-rl needs a renderer for the model: name one under [orchestrator.renderer] for a fine-tune.
[model]
name = "Qwen/Qwen3-0.6B"

[ckpt]

[inference]

[trainer]

[orchestrator]
batch_size = {defaults.TASKS_PER_STEP * defaults.SAMPLES}
group_size = {defaults.SAMPLES}
"""


def config(package: str, env: Environment, shares: dict[str, list[Share]]) -> str:
    """Each environment of a mixture is a source of its own, with its weight and token limit."""
    sources = (_source(package, env, split, share) for split in shares for share in shares[split])
    return "\n".join([_HEAD, *sources])


def _source(package: str, env: Environment, split: str, share: Share) -> str:
    max_tokens = env._parts.get(share.name, env).max_tokens
    settings = {
        # prime-rl names a log file after it.
        "name": f"{package}-{list(env._parts).index(share.name) + 1}" if env._parts else package,
        "ratio": share.weight if env._parts and split == "train" else None,
        "sampling.max_completion_tokens": max_tokens,
        "env.taskset.id": package,
        "env.taskset.split": split,
        "env.taskset.part": share.name if env._parts else None,
    }
    lines = [f"{key} = {toml_value(value)}" for key, value in settings.items() if value is not None]
    return "\n".join([f"[[orchestrator.{split}.source]]", *lines, ""])
