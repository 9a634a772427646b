"""How fast a model trains and samples on this machine, from a few seconds of doing both."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import psutil
import torch

from pentagym.distill.estimates.speed import Rates, Speed
from pentagym.distill.estimates.workload import Workload
from pentagym.models.local import memory
from pentagym.models.local.cpu.llama import mixed_precision
from pentagym.models.local.engines import Job, TreeEngine
from pentagym.models.local.head import head_logits
from pentagym.models.local.model import LocalModel
from pentagym.models.local.policy import TORCH_THREAD, load_policy
from pentagym.models.local.tree.attention import attend_causally
from pentagym.models.pretrained import local_name
from pentagym.trainer.local.backend import check_same_tokenizer
from pentagym.trainer.local.passes import accumulate_gradients
from pentagym.trainer.sequences import TokenSequence

_PROBE_SECONDS = 1.0
_SHORTEST, _LONGEST = 16, 1024
_ROWS, _KEYS = 256, 1536
_DECODING_ROWS, _DECODING_STEPS = 16, 3
_READ_RATE = 2e8  # bytes a second, at least, once the files are downloaded


def measure(
    model: LocalModel, load: Workload, load_seconds: float, teacher: str | Path | None
) -> Speed:
    speed = TORCH_THREAD.submit(_measure, model, load, load_seconds).result()
    if teacher is None:
        return speed
    # Loading it now also refuses a wrong one before anything is trained.
    loaded = TORCH_THREAD.submit(load_policy, local_name(teacher)).result()
    check_same_tokenizer(model.policy, loaded)
    return replace(speed, teacher_bytes=memory.weight_bytes(loaded.network))


def _measure(model: LocalModel, load: Workload, load_seconds: float) -> Speed:
    network, loaded = model.policy.network, psutil.Process().memory_info().rss
    rl = _training_rates(model, network.dtype, exact=True)
    dtype = mixed_precision(network)
    if dtype == network.dtype:
        sft = replace(rl, longest=memory.checkpointing_threshold(network, supervised=True))
    else:
        sft = _training_rates(model, dtype, exact=False)
    with torch.no_grad():
        pair = _pair_seconds(model, network.dtype)
    _prefill(model, 2)  # the first step packs the weights
    size, seconds = _grow(partial(_prefill, model), model.policy.context)
    image = _image_seconds(model, load)
    step, each = _decoding_seconds(model, load, pair)
    # Recurrent states have a budget as large as the KV cache's.
    cache = memory.cache_capacity(network) * memory.node_bytes(network)
    packs = network.device.type == "cpu" and memory.has_room_to_pack(network)
    return Speed(
        sft=sft,
        rl=rl,
        prefill_token=max(seconds / size - pair * size / 2, seconds / size / 2),
        prefill_pair=pair,
        decode_step=step,
        decode_token=each,
        shares_prefixes=model.policy.on_tree,
        context=model.policy.context,
        load_seconds=min(load_seconds, 2 + memory.weight_bytes(network) / _READ_RATE),
        loaded_bytes=loaded,
        machine_bytes=memory.machine_bytes(),
        cache_nodes=memory.cache_capacity(network),
        node_bytes=memory.node_bytes(network),
        pass_tokens=memory.pass_capacity(network, dtype),
        weight_bytes=memory.weight_bytes(network),
        packed_bytes=memory.weight_bytes(network) // 2 if packs else 0,
        kept_nodes=room.nodes if (room := memory.kept_room(network)) else 0,
        kept_bytes=memory.kept_bytes(network),
        kept_budget=memory.kept_budget(),
        state_bytes=cache if memory.state_capacity(network) else 0,
        image=image,
    )


def _training_rates(model: LocalModel, dtype: torch.dtype, *, exact: bool) -> Rates:
    policy, network = model.policy, model.policy.network

    def train(size: int) -> None:
        sequence = TokenSequence(_ids(model, size), [size - 1], [], 1.0)
        accumulate_gradients(policy, [sequence], lambda _, s: s.logprobs.sum(), 1.0, exact=exact)
        policy.model.zero_grad()

    def head() -> None:
        width = network.get_input_embeddings().weight.shape[1]
        hidden = torch.zeros(_ROWS // 2, width, dtype=network.dtype, device=network.device)
        head_logits(network, hidden.requires_grad_()).logsumexp(-1).sum().backward()

    pair, step = _pair_seconds(model, dtype), _seconds(partial(train, _SHORTEST))
    size, seconds = _grow(train, policy.context)
    token = max((seconds - step) / (size - _SHORTEST) - pair * size / 2, seconds / size / 2)
    longest = memory.checkpointing_threshold(network, None, dtype, supervised=not exact)
    target = _seconds(head) / (_ROWS // 2)
    return Rates(step, token, pair, target, longest, memory.pass_bytes(network, dtype))


def _pair_seconds(model: LocalModel, dtype: torch.dtype) -> float:
    """One layer's attention is timed alone: a whole pass at a real length would take too long."""
    network = model.policy.network
    config = network.config.get_text_config()
    if not (heads := getattr(config, "num_attention_heads", 0)):
        return 0.0
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    shapes = (heads, _ROWS, dim), (key_heads, _KEYS, dim), (key_heads, _KEYS, dim)
    inputs = [torch.randn(1, *s, dtype=dtype, device=network.device) for s in shapes]

    def attend() -> None:
        for _ in range(4):
            output = attend_causally(*(each.requires_grad_() for each in inputs))
            if torch.is_grad_enabled():
                output.sum().backward()

    layers: int = config.num_hidden_layers
    return _seconds(attend) / 4 * layers / (_ROWS * _KEYS)


def _image_seconds(model: LocalModel, load: Workload) -> float:
    """One of an image's positions sends all of it through the tower, which may take minutes."""
    seconds: list[float] = []
    for shown in load.some_images:
        job = Job([shown.first_key, *_ids(model, 1)], 1, 0.0, frozenset(), Random(0))
        seconds.append(_once(partial(model.engine.step, [job])))
        if sum(seconds) > 4 * _PROBE_SECONDS:
            break
    # The first also builds kernels.
    return (
        max(0.0, fmean(seconds[1:] or seconds) - _once(partial(_prefill, model, 2)))
        if seconds
        else 0.0
    )


def _decoding_seconds(model: LocalModel, load: Workload, pair: float) -> tuple[float, float]:
    """Seconds for a step, and for each token in it, which mostly go on reading the KV cache."""
    step = _step_seconds(model, [_ids(model, 2)])
    if isinstance(model.engine, TreeEngine):
        # Short replies end early, so on average a step has a part of the rollouts in flight.
        spread = load.prompts[:: max(1, len(load.prompts) // _DECODING_ROWS)]
        prompts = [prompt[: model.policy.context - 2 - _DECODING_STEPS] for prompt in spread]
        model.engine.skip_prefill(prompts)
        scale, attention = load.context / fmean(map(len, prompts)), 0.0
    else:
        prompts = [_ids(model, 2) for _ in range(_DECODING_ROWS)]
        scale, attention = 1.0, load.context * pair
    each = max(0.0, _step_seconds(model, prompts) - step) / len(prompts)
    model.engine.release()
    return step, each * scale + attention


def _step_seconds(model: LocalModel, prompts: list[list[int]]) -> float:
    jobs = [Job(prompt, 2 + _DECODING_STEPS, 1.0, frozenset(), Random()) for prompt in prompts]
    seconds = [_once(partial(model.engine.step, jobs)) for _ in range(2 + _DECODING_STEPS)]
    return fmean(seconds[2:])  # the first is the prefill, and the second builds kernels


def _prefill(model: LocalModel, tokens: int) -> None:
    model.engine.step([Job(_ids(model, tokens), 1, 0.0, frozenset(), Random(0))])


def _grow(work: Callable[[int], None], context: int) -> tuple[int, float]:
    """A size that takes long enough to time well, and its seconds.

    Each timing is at a new size, since real batches too have their kernels built first.
    """
    size = 2 * _SHORTEST
    while 2 * size <= min(_LONGEST, context - 2) and _once(partial(work, size)) < _PROBE_SECONDS:
        size *= 2
    return size, fmean(_once(partial(work, size + more)) for more in (-1, 1))


def _seconds(work: Callable[[], None]) -> float:
    """The first call at a size also builds kernels for it."""
    return min(_once(work), _once(work))


def _once(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _ids(model: LocalModel, count: int) -> list[int]:
    """New ids each time, so that none is in the KV cache."""
    return Random().choices(range(len(model.policy.tokenizer)), k=count)
