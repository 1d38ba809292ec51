"""Composite operators that PyTorch takes apart whatever the table of decompositions says, and should not."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import no_python_dispatcher
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq

aten = torch.ops.aten

INTERPOLATIONS = aten.upsample_bilinear2d, aten.upsample_bicubic2d
_PLAIN_ATTENTION = aten._scaled_dot_product_attention_math.default
_DEEPEST_HEAD = 256


def interpolation(op: Any, way: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Its parts would round uint8 otherwise than eager PyTorch does."""
    if x.dtype != torch.uint8:
        return way(x, *args, **kwargs)
    if op is op.overloadpacket.vec:
        size, align_corners, factors = args
        args = upsample_compute_output_size(x.size(), size, factors), align_corners, *(factors or ())
    with no_python_dispatcher():
        return op.overloadpacket.default(x, *args, **kwargs)


def _may_need_more_derivatives(*operands: torch.Tensor | None) -> bool:
    """The fused operator has only the first, and only in reverse mode."""
    tangents = (forward_ad.unpack_dual(x, level=0).tangent for x in operands if x is not None)
    return torch._C._are_functorch_transforms_active() or any(x is not None for x in tangents)


def _is_fusible(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> bool:
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32) or {q.ndim, k.ndim, v.ndim} != {4}:
        return False
    if mask is not None and (
        not mask.is_floating_point() or (mask.requires_grad and torch.is_grad_enabled())
    ):
        return False
    facts = (
        sym_eq(tuple(k.shape), tuple(v.shape)),
        q.shape[0] == k.shape[0],
        q.shape[1] % max(k.shape[1], 1) == 0 if isinstance(k.shape[1], int) else q.shape[1] == k.shape[1],
        mask is None or mask.ndim <= 4,
    )
    is_known = all(map(statically_known_true, facts)) and not free_unbacked_symbols([q, k])
    return is_known and bool(q.numel() > 0 and k.numel() > 0 and q.shape[3] <= _DEEPEST_HEAD)


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch gets here if its own kernels lack the GPU, the type or the mask's strides, and stores fp32 scores.

    The CPU's operator serves any device, since the importer has both its directions.
    """
    given = q, k, v, attn_mask, dropout_p, is_causal, dropout_mask
    result, weights = _PLAIN_ATTENTION._op_dk(DispatchKey.CompositeImplicitAutograd, *given, **options)
    if (
        not dropout_p
        and _is_fusible(q, k, v, attn_mask)
        and not _may_need_more_derivatives(q, k, v, attn_mask)
    ):
        result = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
        )[0].contiguous()
    return result, weights


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """For a trace."""
    keys = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    kernels: dict[Any, dict[Any, Callable[..., Any]]] = {_PLAIN_ATTENTION: {keys[1]: _attention}}
    for op in (getattr(packet, name) for packet in INTERPOLATIONS for name in ("default", "vec")):
        own = op.py_kernels
        kernels[op] = {key: functools.partial(interpolation, op, own[key]) for key in keys if key in own}
    with contextlib.ExitStack() as undo:
        for op, ours in kernels.items():
            undo.callback(_set_kernels, op, dict(op.py_kernels))
            _set_kernels(op, op.py_kernels | ours)
        yield


def _set_kernels(op: Any, kernels: dict[Any, Callable[..., Any]]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()
