"""CPU kernels: products with frozen weights, and fused layers with hand-written gradients.

Each product takes the fastest of torch's kernels for its shape. With few tokens, as in decoding,
BLAS is much faster when the weight is the left operand.

Autograd makes a new tensor for each operation, and adds up the gradients of a tensor's consumers.
On a CPU that memory traffic takes a seventh of a training pass, which the fused layers save. Each
allows one backward pass. States are [tokens, width]. Products are in the precision of their
inputs, while the residual states and the adapters stay in fp32.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability()
# torch's BLAS leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast.
_ONEDNN = _KERNELS == "AVX512"
_ONEDNN_WEIGHT = 100_000  # a smaller product is over before oneDNN has started it
_HEAD_WEIGHT = 20_000_000  # BLAS would spend a third of its time copying so large a weight

NATIVE_BF16 = _ONEDNN and torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001

_SIMD_WIDTH = 16  # BLAS can take twice as long over 15 columns as over 16

# Where a convolution beat BLAS on an AVX2 processor. It costs more to start, and BLAS catches up
# as there are more columns.
_CONVOLVES = _KERNELS == "AVX2"
_LARGE_WEIGHT = 1_500_000
_MOST_COLUMNS = 64

_PACKS = "fbgemm" in torch.backends.quantized.supported_engines
_PACKED_WEIGHT = 100_000


def packed(weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """`rows @ weight.T` from a copy in fp16, if that loses nothing, as when it was saved in bf16.

    The arithmetic stays in fp32. With few rows it is twice as fast, as half as much is read.
    """
    if not (_PACKS and weight.dtype == torch.float32 and weight.numel() >= _PACKED_WEIGHT):
        return None
    # Only values near zero may move, and by less than fp32 rounds the others.
    if not (weight.half().float().sub_(weight)).norm() <= 2**-23 * weight.norm():
        return None
    copy = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda rows: torch.ops.quantized.linear_dynamic_fp16(rows, copy)


def product(weight: Tensor, columns: Tensor, onto: Tensor | None = None) -> Tensor:
    """`weight @ columns`, added in place to `onto` if there is one."""
    count = columns.shape[1]
    if _takes_onednn(weight) and count > 1:
        outputs = _onednn(weight, columns.T)
    elif _CONVOLVES and 1 < count <= _MOST_COLUMNS and weight.numel() >= _LARGE_WEIGHT:
        outputs = _convolved(weight, columns)
    elif count > 1 and count % _SIMD_WIDTH:
        outputs = torch.mm(weight, functional.pad(columns, (0, -count % _SIMD_WIDTH)))[:, :count]
    else:
        return torch.mm(weight, columns) if onto is None else onto.addmm_(weight, columns)
    return outputs if onto is None else onto.add_(outputs)


def add_linear(onto: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` in the precision of `rows`, added in place to `onto` if there is one."""
    if rows.dtype == torch.float32 and _takes_onednn(weight):
        return _onednn(rows, weight) if onto is None else onto.add_(_onednn(rows, weight))
    right = weight.to(rows.dtype).T
    return rows @ right if onto is None else onto.addmm_(rows, right)


def linear(layer: Any, rows: Tensor) -> Tensor:
    """`layer(rows)`, with a gradient for the rows."""
    plain = type(layer) is torch.nn.Linear and layer.bias is None
    fast = plain and not layer.weight.requires_grad and _takes_onednn(layer.weight, _HEAD_WEIGHT)
    outputs: Tensor = _Linear.apply(rows, layer.weight) if fast else layer(rows)
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return _onednn(rows.float(), weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _onednn(gradient, ctx.weight.T) if _ONEDNN else gradient @ ctx.weight, None


def _takes_onednn(weight: Tensor, on_avx2: float = math.inf) -> bool:
    """`on_avx2` is the least size at which it does so without AVX-512."""
    unsharded = type(weight) in (Tensor, torch.nn.Parameter)
    least = _ONEDNN_WEIGHT if _ONEDNN else on_avx2 if _KERNELS == "AVX2" else math.inf
    large = weight.numel() >= least
    return unsharded and large and weight.is_cpu and weight.dtype == torch.float32


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. torch has no public way to ask for this kernel in fp32."""
    kernel = torch.ops.mkldnn._linear_pointwise  # noqa: SLF001
    outputs: Tensor = kernel(left, right, None, "none", [], "")
    return outputs


def narrow(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with an adapter's rank as one of its sizes. BLAS takes twice as long."""
    large = max(left.numel(), right.numel()) >= _ONEDNN_WEIGHT
    fast = large and _KERNELS in ("AVX2", "AVX512") and left.dtype == torch.float32
    return _onednn(left, right.T) if fast else left @ right


def _convolved(weight: Tensor, columns: Tensor) -> Tensor:
    """The weight's rows are an image's pixels, which oneDNN reads where they are. BLAS copies."""
    image = weight.view(1, 1, *weight.shape).permute(0, 3, 1, 2)
    return functional.conv2d(image, columns.T[:, :, None, None])[0, :, 0].T


def project(
    inputs: Tensor,
    *layers: Any,
    onto: Tensor | None = None,
    again: Callable[[], Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Each frozen layer's output with its adapter's. A single one's may be added `onto` states.

    `again` computes the inputs for the backward pass, which then need not be kept.
    """
    adapters = (weight.to(inputs.dtype) for weight in adapters_of(*layers))
    outputs: tuple[Tensor, ...] = _Project.apply(inputs, onto, (layers, again), *adapters)
    return outputs


def adapters_of(*layers: Any) -> list[Tensor]:
    """For layers with the same input: their first halves, scaled and joined; then each second."""
    pairs = [(layer, layer.active_adapters[0]) for layer in layers]
    down = torch.cat([layer.lora_A[name].weight * layer.scaling[name] for layer, name in pairs])
    return [down, *(layer.lora_B[name].weight for layer, name in pairs)]


def up_gradients(
    gradients: Sequence[Tensor], lows: Sequence[Tensor], ups: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """From those of each `low @ up.T`, the gradient of the `lows` joined, and of each `up`."""
    grad_lows = [narrow(each, up) for each, up in zip(gradients, ups, strict=True)]
    grad_ups = [narrow(low.T, each).T for each, low in zip(gradients, lows, strict=True)]
    return torch.cat(grad_lows, 1), grad_ups


def normalised(states: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """An RMS norm's output, and the scale that it gave each row."""
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    scale: Tensor = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
    return (states * scale).mul_(weight), scale


def norm_gradient(gradient: Tensor, states: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    """From that of an RMS norm's output, the gradient of its input."""
    weighted = gradient * weight
    along = (weighted * states).mean(-1, keepdim=True).mul_(scale.square())
    return weighted.addcmul_(states, along, value=-1).mul_(scale)


def rms_norm(norm: Any, states: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply a frozen RMS norm."""
    normed: Tensor = _RmsNorm.apply(states, norm.weight, norm.variance_epsilon)
    return normed.to(dtype)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The backward pass overwrites `up`."""
    product: Tensor = _Gate.apply(gate, up)
    return product


def attend_in_bf16(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[heads, rows, dim], with the query scaled. torch's CPU kernel is no faster than in fp32."""
    attended: Tensor = _Attend.apply(query, keys, values, mask)
    return attended


def attend_past_prefix(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """SDPA with a mask for only the last keys. Every row must see one of those."""
    # The kernel takes a head's numbers to be adjacent, and does not check.
    parts = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, keys, values))
    attended: Tensor = _AttendInTwo.apply(*parts, mask, scale)
    return attended


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, onto: Tensor | None, options: Any, down: Tensor, *ups: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layers, ctx.again = options
        lows = (inputs @ down.T).split([up.shape[1] for up in ups], 1)
        ctx.save_for_backward(None if ctx.again else inputs, down, *lows, *ups)
        outputs = []
        for layer, low, up in zip(ctx.layers, lows, ups, strict=True):
            output = add_linear(low @ up.T, inputs, layer.weight)
            if layer.bias is not None:
                output.add_(layer.bias)
            outputs.append(output if onto is None else output.to(onto.dtype).add_(onto))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, *rest = ctx.saved_tensors
        inputs, ctx.again = ctx.again() if ctx.again else inputs, None
        grad_onto = gradients[0] if ctx.needs_input_grad[1] else None
        gradients = tuple(each.to(inputs.dtype) for each in gradients)
        grad_low, grad_ups = up_gradients(gradients, rest[: len(gradients)], rest[len(gradients) :])
        grad_inputs = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad_low @ down
            for each, layer in zip(gradients, ctx.layers, strict=True):
                add_linear(grad_inputs, each, layer.weight.T)
        return grad_inputs, grad_onto, None, grad_low.T @ inputs, *grad_ups


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, scale = normalised(states, weight, epsilon)
        ctx.save_for_backward(states, scale, weight)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return norm_gradient(gradient, *ctx.saved_tensors), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(up.mul_(gradient), gate, grad_input=up)
        return grad_gate, functional.silu(gate).mul_(gradient)


class _Attend(torch.autograd.Function):
    """The weights are computed again in the backward pass, as they are too large to keep."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(query, keys, values, mask)
        return _weights(query, keys.contiguous(), mask) @ values.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, mask = (each.contiguous() for each in ctx.saved_tensors)
        weights, gradient = _weights(query, keys, mask), gradient.contiguous()
        grad_values = (gradient.mT @ weights).mT
        grad_scores = torch.ops.aten._softmax_backward_data(  # noqa: SLF001
            gradient @ values.mT, weights, -1, weights.dtype
        )
        return grad_scores @ keys, (query.mT @ grad_scores).mT, grad_values, None


def _weights(query: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    scores = query @ keys.mT
    scores[..., -mask.shape[-1] :] += mask
    return scores.softmax(-1)


class _AttendInTwo(torch.autograd.Function):
    """Flash attention on each part of the keys. Its backward pass needs only the joint result."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
        (first, first_sum), (last, last_sum) = (
            kernel(query, *part, attn_mask=masked, scale=scale)
            for *part, masked in _two_parts(keys, values, mask)
        )
        total = torch.logaddexp(first_sum, last_sum)
        output: Tensor = first.lerp_(last, (last_sum - total).exp_()[..., None].to(last.dtype))
        ctx.save_for_backward(query, keys, values, mask, output, total)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, mask, *results = ctx.saved_tensors
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward  # noqa: SLF001
        first, last = (
            kernel(gradient, query, *part, *results, 0.0, False, attn_mask=masked, scale=ctx.scale)
            for *part, masked in _two_parts(keys, values, mask)
        )
        joined = (torch.cat(pair, 2) for pair in zip(first[1:], last[1:], strict=True))
        return first[0].add_(last[0]), *joined, None, None


def _two_parts(keys: Tensor, values: Tensor, mask: Tensor) -> list[tuple[Any, ...]]:
    sizes = [keys.shape[2] - mask.shape[-1], mask.shape[-1]]
    return list(zip(keys.split(sizes, 2), values.split(sizes, 2), (None, mask), strict=True))
