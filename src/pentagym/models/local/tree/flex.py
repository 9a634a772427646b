"""Block-sparse attention over a token tree, for training on a GPU. No dense mask is ever made."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from pentagym.core.errors import describe
from pentagym.models.local.tree.token_tree import TokenTree

BLOCK = 128


def block_mask(
    tree: TokenTree, start: int, stop: int, device: torch.device, window: int | None = None
) -> BlockMask:
    """Rows are the nodes from `start` to `stop`, and keys all nodes up to `stop`."""
    firsts, ends = (torch.tensor(values[:stop], device=device) for values in tree.spans())
    # Kernels read whole blocks. A padding key has an empty span, which no row falls in.
    rows = torch.cat([firsts[start:], firsts[-1].expand((start - stop) % BLOCK)])
    firsts = functional.pad(firsts, (0, -stop % BLOCK), value=len(tree))
    ends = functional.pad(ends, (0, -stop % BLOCK))

    depths = torch.tensor(tree.depths[:stop], device=device)
    # The depth that a key must exceed, for each row.
    floors = torch.cat([depths[start:], depths[-1].expand((start - stop) % BLOCK)])
    floors -= window or len(tree)
    depths = functional.pad(depths, (0, -stop % BLOCK))

    def visible(_batch: Tensor, _head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (firsts[key] <= rows[row]) & (rows[row] < ends[key]) & (depths[key] > floors[row])

    (row_low, row_high), (first_low, first_high), (end_low, end_high) = (
        values.view(-1, BLOCK).aminmax(dim=1) for values in (rows, firsts, ends)
    )
    some = (first_low <= row_high[:, None]) & (row_low[:, None] < end_high)
    whole = (first_high <= row_low[:, None]) & (row_high[:, None] < end_low)
    (floor_low, floor_high), (depth_low, depth_high) = (
        values.view(-1, BLOCK).aminmax(dim=1) for values in (floors, depths)
    )
    some &= depth_high > floor_low[:, None]
    whole &= depth_low > floor_high[:, None]
    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole),
        *_listed(whole),
        BLOCK_SIZE=BLOCK,
        mask_mod=visible,
        seq_lengths=(stop - start, stop),
    )


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of rows, how many key blocks are chosen, and those first in a list."""
    flags = chosen.int()[None, None]
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: BlockMask, scale: float | None
) -> Tensor:
    """From [1, heads, rows, dim] and [key heads, nodes, dim], to [1, rows, heads, dim]."""
    output: Tensor = _kernel()(
        query, keys[None], values[None], block_mask=mask, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()


@cache
def _kernel() -> Callable[..., Any]:
    """With `fullgraph` it raises where it would run uncompiled, with a dense score matrix."""
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Only the newest `torch.compile` takes this itself. The usual limit is 8 variants.
        with torch._dynamo.config.patch(recompile_limit=256):  # noqa: SLF001
            return compiled(*args, **kwargs)

    return kernel


@cache
def works(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, dim: int) -> bool:
    """Try it once for this shape: it needs a compiler at run time, and not every GPU takes it."""
    try:
        # The first call may come from a checkpointed layer, which must not see the trial's tensors.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for start in (0, 200):  # without a held prefix, and with one
                _compare_with_dense(device, dtype, heads, key_heads, dim, start)
    except torch.OutOfMemoryError:
        raise  # it says nothing of the kernel, and the step is tried again
    except Exception as error:  # compilers fail in many ways; whatever it is, masks still work
        cause = describe(error).partition("\n")[0]
        logging.getLogger("pentagym").warning(
            "Training without FlexAttention, with slower dense masks: %s", cause
        )
        return False
    return True


@torch.enable_grad()
def _compare_with_dense(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, dim: int, start: int
) -> None:
    tree, generator = TokenTree(), torch.Generator(device).manual_seed(0)
    for branch in range(3):
        tree.add([0] * 200 + [branch + 1] * 150)
    mask = block_mask(tree, start, len(tree), device)
    nodes = torch.arange(len(tree), device=device)
    dense = mask.mask_mod(nodes, nodes, nodes[: len(tree) - start, None], nodes)
    # After a prefix, keys and values are the first part of a longer tensor.
    room = len(tree) + start
    drawn = (
        torch.randn(shape, generator=generator, device=device, dtype=dtype)[..., : len(tree), :]
        for shape in [(1, heads, len(tree) - start, dim), *[(key_heads, room, dim)] * 2]
    )
    query, keys, values = inputs = [each.detach().requires_grad_() for each in drawn]
    expected = functional.scaled_dot_product_attention(
        query, keys[None], values[None], dense, enable_gqa=True
    ).transpose(1, 2)
    results = [
        (output, *torch.autograd.grad(output, inputs, expected.detach()))
        for output in (attend(query, keys, values, mask, dim**-0.5), expected)
    ]
    if not all((a - b).norm() <= 0.03 * b.norm() for a, b in zip(*results, strict=True)):
        raise ArithmeticError("a trial gave other results than dense attention")
