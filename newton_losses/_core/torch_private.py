"""Every private call into torch, so that a new release of it can break only this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_eager(x: Tensor) -> bool:
    """Whether nothing but ordinary autograd traces or transforms this call."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(x)
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_concrete(x: Tensor) -> bool:
    """Whether `x` holds numbers that can be read now."""
    plain = type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta
    return is_eager(x) and plain and not torch._C._len_torch_dispatch_stack()


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without the microseconds that it spends on transforms."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running retains its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def shadows_collectives(model: Any) -> bool:
    """Whether a DistributedDataParallel `model` is under a join in which finished processes stay on."""
    return model._join_config.enable and not model._join_config.throw_on_early_termination


def constant_when_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def copy_on_write(x: Tensor) -> Tensor:
    """A copy of `x` that shares its memory until either is written to, where that is safe.

    A write moves the whole storage, so it must be no larger than `x`. Nor may NumPy or another process point
    into it, which torch marks by forbidding a resize.
    """
    if x.is_cpu and is_concrete(x) and x.layout == torch.strided and x.is_contiguous():
        storage = x.untyped_storage()
        if storage.resizable() and storage.nbytes() == x.nbytes:
            try:
                return torch._lazy_clone(x)
            except RuntimeError:  # memory from an allocator that cannot share it
                pass
    return x.clone()


def quiet_vmap(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """`vmap`, without its warning about each operation that it has to loop over.

    A warnings filter would do, but changing one makes Python repeat every warning that it has shown once.
    """
    set_warning = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
    set_warning(False)
    try:
        return torch.vmap(function)(batch)
    finally:
        set_warning(True)
