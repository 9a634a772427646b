"""Number formats on a GPU: layers compute in bf16, while trained weights and logits are fp32.

Weights are cast, as in FSDP's mixed precision. Autocast would cast them again for every token, and
leave queries and keys in fp32. This way `--full` and LoRA give the layers the same types.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

_copies: "ContextVar[dict[Tensor, Tensor] | None]" = ContextVar("weight_copies", default=None)
_CAST = "cast_to_bf16"  # a module's attribute: the names of its weights that are cast


class WeightCopies:
    """Inside `with`, what is derived from a weight is made once, and kept as long as this is.

    It is for a sampler, which must make a new one when the weights change.
    """

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}

    def __enter__(self) -> None:
        self._token = _copies.set(self._copies)

    def __exit__(self, *_: object) -> None:
        _copies.reset(self._token)


def derived(weight: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, which a sampler computes once for this weight."""
    copies = _copies.get()
    if copies is None or torch.is_grad_enabled():
        return make()
    if weight not in copies:
        copies[weight] = make()
    return copies[weight]


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight if weight.dtype == dtype else derived(weight, lambda: weight.to(dtype))


def compute_in_bf16(network: Any) -> Callable[[], None]:
    """Run an fp32 language model's layers in bf16. Returns a function that undoes it."""
    exact = getattr(network, "_keep_in_fp32_modules_strict", None) or ()
    paths = {module: name for name, module in network.named_modules()}
    hooks, owners = [], []
    for block in _blocks(network.get_decoder(), network.get_output_embeddings()):
        if isinstance(block, nn.Embedding):
            hooks.append(block.register_forward_hook(_output_to_bf16))
            continue
        for owner in block.modules():
            own = [name for name, _ in owner.named_parameters(recurse=False)]
            vars(owner)[_CAST] = [
                name for name in own if not any(each in f"{paths[owner]}.{name}" for each in exact)
            ]
            owners.append(owner)
        hooks.append(block.register_forward_pre_hook(_show_casts))
        hooks.append(block.register_forward_hook(_hide_casts, always_call=True))

    def undo() -> None:
        for hook in hooks:
            hook.remove()
        for owner in owners:
            vars(owner).pop(_CAST, None)

    return undo


def is_cast(module: nn.Module) -> bool:
    return bool(vars(module).get(_CAST))


def _blocks(module: nn.Module, head: nn.Module) -> Iterator[nn.Module]:
    """The parts of the layers. Gradient checkpointing would not run a whole layer's hooks again."""
    for child in module.children():
        holds_layers = any(isinstance(m, GradientCheckpointingLayer) for m in child.modules())
        if holds_layers or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks(child, head)
        elif child is not head and any(True for _ in child.parameters()):
            yield child


def _show_casts(block: nn.Module, _inputs: Any) -> None:
    """An ordinary attribute hides a parameter, but not from the optimiser or the state dict."""
    for owner in block.modules():
        for name in vars(owner).get(_CAST, ()):
            vars(owner)[name] = cast(getattr(owner, name), torch.bfloat16)


def _hide_casts(block: nn.Module, *_: Any) -> None:
    for owner in block.modules():
        for name in vars(owner).get(_CAST, ()):
            vars(owner).pop(name, None)


def _output_to_bf16(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.bfloat16()


def give_fp32_logits(head: Any) -> None:
    """Logits rounded to bf16 would be most of the gap between a sampler's and a trainer's."""
    if type(head) is nn.Linear:
        head.__class__ = Fp32Head
        return
    for layer in head.modules():  # one with an adapter, which can be untied as it is frozen
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dtype != torch.float32:
                setattr(layer, name, nn.Parameter(weight.float(), weight.requires_grad))
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


class Fp32Head(nn.Linear):
    """Its product runs on tensor cores: in bf16 if the weight is, and else in TF32."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(self.weight.dtype)
        logits: Tensor = _HeadProduct.apply(rows, self.weight)
        if self.bias is not None:
            logits = logits + self.bias
        return logits if inputs.ndim == 2 else logits.view(*inputs.shape[:-1], -1)


class _HeadProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if rows.is_cuda and rows.dtype == torch.bfloat16:
            return torch.mm(rows, weight.T, out_dtype=torch.float32)
        with _tf32():
            return rows.float() @ cast(weight, torch.float32).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.to(weight.dtype)
        with _tf32():
            return (
                gradient @ weight if needed[0] else None,
                gradient.T @ rows if needed[1] else None,
            )


@contextmanager
def _tf32() -> Iterator[None]:
    """Never globally: RoPE is an fp32 product, and TF32 would round positions past 2,048."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


class InFp32(TorchFunctionMode):
    """Compute in fp32 with a network that is held in bf16, for the checks at load.

    In bf16, two correct ways to compute a real model's logits can differ by as much as a wrong one.
    A weight is converted for one operation at a time, so that no second model is held.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # These round nothing, and would convert a large weight to read a little of it.
        if func.__name__ == "__get__":
            return func(*args)
        if func in (functional.embedding, Tensor.__getitem__):
            return _widened(func(*args, **kwargs or {}))
        return func(*map(_widened, args), **{k: _widened(v) for k, v in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
        return value.float()
    return torch.float32 if value is torch.bfloat16 else value
