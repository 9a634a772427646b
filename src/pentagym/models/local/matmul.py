"""Products with frozen weights on a CPU, each by the fastest of torch's kernels for it.

With few tokens, as in decoding, BLAS is much faster when the weight is the left operand.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KERNELS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability()
# torch's BLAS leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast.
_ONEDNN = _KERNELS == "AVX512"
_ONEDNN_WEIGHT = 100_000  # a smaller product is over before oneDNN has started it

NATIVE_BF16 = _ONEDNN and torch.cpu._is_avx512_bf16_supported()

_LANES = 16  # BLAS can take twice as long over 15 columns as over 16

# Where a convolution beat BLAS on an AVX2 processor. It costs more to start, and BLAS catches up
# as there are more columns.
_CONVOLVES = _KERNELS == "AVX2"
_LARGE_WEIGHT = 1_500_000
_MOST_COLUMNS = 64


def product(weight: Tensor, columns: Tensor, onto: Tensor | None = None) -> Tensor:
    """`weight @ columns`, added in place to `onto` if there is one."""
    count = columns.shape[1]
    if _takes_onednn(weight) and count > 1:
        outputs = _onednn(weight, columns.T)
    elif _CONVOLVES and 1 < count <= _MOST_COLUMNS and weight.numel() >= _LARGE_WEIGHT:
        outputs = _convolved(weight, columns)
    elif count > 1 and count % _LANES:
        outputs = torch.mm(weight, functional.pad(columns, (0, -count % _LANES)))[:, :count]
    else:
        return torch.mm(weight, columns) if onto is None else onto.addmm_(weight, columns)
    return outputs if onto is None else onto.add_(outputs)


def add_linear(onto: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Add `rows @ weight.T` in place, in the precision of `rows`."""
    if rows.dtype == torch.float32 and _takes_onednn(weight):
        return onto.add_(_onednn(rows, weight))
    return onto.addmm_(rows, weight.to(rows.dtype).T)


def linear(layer: Any, rows: Tensor) -> Tensor:
    """`layer(rows)`, with a gradient for the rows."""
    plain = type(layer) is torch.nn.Linear and layer.bias is None
    fast = plain and not layer.weight.requires_grad and _takes_onednn(layer.weight)
    outputs: Tensor = _Linear.apply(rows, layer.weight) if fast else layer(rows)
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return _onednn(rows.float(), weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _onednn(gradient, ctx.weight.T), None


def _takes_onednn(weight: Tensor) -> bool:
    whole = type(weight) in (Tensor, torch.nn.Parameter)  # and not sharded
    large = weight.numel() >= _ONEDNN_WEIGHT
    return _ONEDNN and whole and large and weight.is_cpu and weight.dtype == torch.float32


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. torch has no public way to ask for this kernel in fp32."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return outputs


def _convolved(weight: Tensor, columns: Tensor) -> Tensor:
    """The weight's rows are an image's pixels, which oneDNN reads where they are. BLAS copies."""
    image = weight.view(1, 1, *weight.shape).permute(0, 3, 1, 2)
    return functional.conv2d(image, columns.T[:, :, None, None])[0, :, 0].T
