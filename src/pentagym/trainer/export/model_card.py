"""An exported model's README. People publish it, so it holds no path, address or task."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from pentagym.runs.records import RunRecord

GGUF_FILE = "model.gguf"

_VLLM_PARSERS = {
    None: "hermes",
    "hermes": "hermes",
    "harmony": "openai",
    "xml": "qwen3_xml",
    "llama": "llama3_json",
    "mistral": "mistral --tokenizer-mode hf",
}
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?", re.ASCII)
_SETTINGS = (
    *("tasks_per_step", "samples", "batch_size", "max_tokens", "temperature"),
    *("lr", "lora_rank", "load_in_4bit", "kl", "entropy", "max_staleness", "seed", "template_args"),
    *("image_size", "drop_system"),
)


@dataclass(frozen=True, slots=True)
class Serving:
    weights: str
    """Their type, such as bfloat16."""
    tool_format: str | None
    exact: bool
    """Whether the chat template gives training's prompts."""
    gguf: bool = False
    ollama: bool = False


def model_card(run: RunRecord, name: str, base: str | None, serving: Serving, *, best: bool) -> str:
    settings, results = run.settings, run.results
    base = base or str(settings.get("model", ""))
    library = "gguf" if serving.gguf else "transformers"
    header = [f"library_name: {library}", "pipeline_tag: text-generation", "tags: [pentagym]"]
    header += [f"base_model: {json.dumps(base)}"] if _HUB_ID.fullmatch(base) else []
    method = "supervised" if run.kind == "sft" else settings.get("algorithm")
    steps = (results.get("best") or {}).get("step") if best else results.get("steps")
    rows = {"method": method, "teacher": settings.get("teacher"), "steps": steps}
    rows |= {key: settings.get(key) for key in _SETTINGS}
    versions = ", ".join(f"{key} {value}" for key, value in run.versions.items())
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {_code(name)}",
        f"{_code(base)}, trained further with Pentagym. The weights are whole, in "
        f"{serving.weights}. The base model's licence applies.",
        "## Serving",
        *_serving(serving),
        "## Held-out results",
        *_results(results, best),
        "These are from before the export. Nothing else was measured: not other tasks, and not "
        "safety.",
        "## Training",
        "\n".join(
            ["| Setting | Value |", "|---|---|"]
            + [f"| {key} | {_code(value)} |" for key, value in rows.items() if value is not None]
        ),
        f"Versions: {_code(versions)}.",
    ]
    return "\n\n".join(parts) + "\n"


def _serving(serving: Serving) -> Iterator[str]:
    if serving.exact:
        yield "The chat template gives the prompts of training, so do not replace it."
    else:
        yield "The chat template does not give all the prompts of training: evaluate your server."
    parser = _VLLM_PARSERS.get(serving.tool_format, "PARSER")
    commands = [f"vllm serve . --enable-auto-tool-choice --tool-call-parser {parser}"]
    if serving.gguf:
        commands = [f"llama-server --model {GGUF_FILE} --jinja --temp 0"]
        commands += ["ollama create my-model -f Modelfile"] * serving.ollama
    yield "\n".join(["```bash", *commands, "```"])
    yield "Send the tools with each request, and a temperature of 0, as in evaluation."


def _results(results: dict[str, Any], best: bool) -> Iterator[str]:
    if results.get("loss_after") is not None:
        before, after = results["loss_before"], results["loss_after"]
        yield f"Loss: {before:.3f} before training, and {after:.3f} after."
        return
    if "after" not in results:
        yield "This training run measured none."
        return
    yield f"Mean reward, with greedy sampling, before training: {_reward(results['before'])}."
    if not best:
        yield f"After training: {_reward(results['after'])}."
        return
    yield (
        f"This checkpoint: {results['best']['reward']:.3f} ({results['best']['failed']} failed). "
        f"It is the best of {len(results['evaluations'])} on these same tasks, so that figure "
        "overstates what it will do on new ones."
    )


def _reward(summary: dict[str, Any]) -> str:
    if summary["mean_reward"] is None:
        return "not scored"
    counts = f"{summary['rollouts']:,} scored, {summary['failed']:,} failed"
    if interval := summary.get("interval"):
        counts += f"; 95% interval {interval[0]:.3f} to {interval[1]:.3f}"
    return f"{summary['mean_reward']:.3f} ({counts})"


def _code(value: object) -> str:
    """Of a folder, only its name. Nothing in it can be read as markup."""
    text = str(value)
    if text.startswith("/") or PureWindowsPath(text).is_absolute():
        text = PureWindowsPath(text).name
    return f"`{re.sub(r'[`|<>]|[^ -~]', '_', text)}`"
