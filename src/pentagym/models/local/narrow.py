"""A weight times a few columns on a CPU, which is most of the time that decoding takes.

With few tokens, BLAS is much faster when the weight is the left operand.
"""

import torch
from torch import Tensor
from torch.nn import functional

_LANES = 16  # BLAS can take twice as long over 15 columns as over 16

# Where a convolution beat BLAS on an AVX2 processor. It costs more to start, and BLAS catches up
# as there are more columns.
_CONVOLVES = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
)
_LARGE_WEIGHT = 1_500_000
_MOST_COLUMNS = 64


def product(weight: Tensor, columns: Tensor, onto: Tensor | None = None) -> Tensor:
    """`weight @ columns`, added in place to `onto` if there is one."""
    count = columns.shape[1]
    if _CONVOLVES and 1 < count <= _MOST_COLUMNS and weight.numel() >= _LARGE_WEIGHT:
        outputs = _convolved(weight, columns)
    elif count > 1 and count % _LANES:
        outputs = torch.mm(weight, functional.pad(columns, (0, -count % _LANES)))[:, :count]
    else:
        return torch.mm(weight, columns) if onto is None else onto.addmm_(weight, columns)
    return outputs if onto is None else onto.add_(outputs)


def _convolved(weight: Tensor, columns: Tensor) -> Tensor:
    """The weight's rows are an image's pixels, which oneDNN reads where they are. BLAS copies."""
    image = weight.view(1, 1, *weight.shape).permute(0, 3, 1, 2)
    return functional.conv2d(image, columns.T[:, :, None, None])[0, :, 0].T
