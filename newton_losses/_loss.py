"""The wrapper."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._autograd import AutogradHessian, differentiate
from ._backward import IGNORES_Y, Attach, Derivatives, Redirect, tapped
from ._contract import mask_position, offers_derivatives, reduce_losses, resolve_reduction
from ._curvature import CURVATURES
from ._curvature._mean_hessian import DENSE_LIMIT
from ._graph import inspect_graph
from ._module import NewtonModule, as_rows
from ._protocol import HessianSum
from ._scalars import Scalar, where
from ._stepper import Call, Stepper

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class NewtonLoss(NewtonModule):
    """Wraps a loss so that `backward` sends a damped Newton direction to the network.

    For N outputs yᵢ of size m, with losses ℓᵢ and gradients gᵢ, the direction is dᵢ = (C + λI)⁻¹gᵢ. The
    value is the wrapped loss's own. The gradient of row i is dᵢ/N for a mean and dᵢ for a sum. Parameters of
    the loss, and its other arguments, get their ordinary gradient.

    Args:
        loss_fn: Called as `loss_fn(y, *args, **kwargs)`. It returns a loss per sample or per element, or a
            scalar already reduced as `reduction` says. Where its `mask` argument, shaped like `y`, is False,
            the direction is zero.
        curvature: C is the batch's mean Hessian ("hessian"), its mean gᵢgᵢᵀ ("fisher"), or each sample's own
            gᵢgᵢᵀ ("sample_fisher").
        damping: The paper's λ, or "auto", which keeps ordinary gradients at their size and needs no tuning.
        reduction: "mean", "sum" or "none". By default the loss's own `reduction`, or else "mean".
        batch_dims: How many leading axes of `y` are the batch. By default 1, or all but the loss's
            `output_dims`.
        indefinite: "abs" takes the absolute value of the Hessian's eigenvalues, so the direction goes
            downhill. "keep" is the published formula.
        process_group: Share curvature and state over this `torch.distributed` group.

    Examples:
        >>> criterion = NewtonLoss(lambda y: (y**4).sum(1), curvature="hessian", damping=0.0)
        >>> y = torch.tensor([[3.0]], requires_grad=True)
        >>> criterion(y).backward()
        >>> y.grad  # 4y³ / 12y²
        tensor([[1.]])
        >>> criterion.target(y)
        tensor([[2.]])
    """

    def __init__(
        self,
        loss_fn: Callable[..., Tensor],
        curvature: str = "fisher",
        damping: float | str = "auto",
        *,
        reduction: str | None = None,
        batch_dims: int | None = None,
        indefinite: str = "abs",
        process_group: Any = None,
    ) -> None:
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise TypeError(f"loss_fn must be a function or an instance of a loss; got {loss_fn!r}")
        reduction = resolve_reduction(loss_fn, reduction)
        stepper = Stepper(
            curvature, damping, reduction=reduction, indefinite=indefinite, process_group=process_group
        )
        super().__init__(stepper, batch_dims)
        self.loss_fn = loss_fn
        self._output_dims: int | None = getattr(loss_fn, "output_dims", None)
        self._is_fused = offers_derivatives(loss_fn)
        self._mask_position = mask_position(loss_fn)
        self._needs_hessian = CURVATURES[curvature].needs_hessian

    def forward(self, y: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        batch_axes = self._batch_axes(y, self._output_dims)
        if not (torch.is_grad_enabled() and y.requires_grad):
            return self._evaluate(y, batch_axes, (args, kwargs))
        explicit = self._needs_hessian or self._stepper.reduction == "none"
        if not torch.compiler.is_compiling():
            return self._forward(y, batch_axes, (args, kwargs), explicit)
        if explicit:  # a compiled graph cannot be differentiated twice
            return torch.compiler.disable(self._forward)(y, batch_axes, (args, kwargs), explicit)
        return self._redirected(y, batch_axes, (args, kwargs))

    def target(self, y: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """The detached z* = y − d, from this process's batch alone. Changes no state."""
        batch_axes = self._batch_axes(y, self._output_dims)
        with torch.inference_mode(False), torch.enable_grad():
            y = _ordinary(y.detach())
            arguments = tuple(map(_ordinary, args)), {name: _ordinary(x) for name, x in kwargs.items()}
            call = self._call(y, batch_axes, arguments)
            _, derive = self._fused(y, batch_axes, call, arguments) or self._traced(
                y, batch_axes, call, arguments
            )
            with torch.no_grad():
                directions = self._stepper.directions(call, *derive(1.0), y.dtype)
                return (y - directions.reshape(y.shape)).to(y.dtype)

    def _forward(self, y: Tensor, batch_axes: int, arguments: Arguments, explicit: bool) -> Tensor:
        call = self._call(y, batch_axes, arguments)
        evaluation = self._fused(y, batch_axes, call, arguments)
        if evaluation is None and not explicit:
            return self._redirected(y, batch_axes, arguments)
        value, derive = evaluation or self._traced(y, batch_axes, call, arguments)
        return Attach.apply(y, value, self._stepper, call, derive)

    def _evaluate(self, y: Tensor, batch_axes: int, arguments: Arguments) -> Tensor:
        losses = self.loss_fn(y, *arguments[0], **arguments[1])
        return reduce_losses(losses, y.shape[:batch_axes], self._stepper.reduction)

    def _mask(self, y: Tensor, arguments: Arguments) -> Tensor | None:
        args, kwargs = arguments
        position = self._mask_position
        mask = args[position] if position is not None and position < len(args) else kwargs.get("mask")
        if not isinstance(mask, Tensor):
            return None
        fits = mask.ndim == y.ndim and all(a in (1, b) for a, b in zip(mask.shape, y.shape, strict=True))
        fits = fits or (self._output_dims is not None and mask.shape == y.shape[y.ndim - mask.ndim :])
        return mask.bool().expand(y.shape) if fits else None

    def _call(self, y: Tensor, batch_axes: int, arguments: Arguments) -> Call:
        return Call(as_rows(y, batch_axes), self._mask(y, arguments), self.training)

    def _redirected(self, y: Tensor, batch_axes: int, arguments: Arguments) -> Tensor:
        """The loss, with its ordinary backward pass supplying the gradients."""
        mask, handle = self._mask(y, arguments), self._stepper.handle
        copy, zeros = Redirect.apply(y, mask, handle, *as_rows(y, batch_axes), self.training, True)
        value = self._evaluate(copy, batch_axes, arguments)
        if not value.requires_grad:
            raise ValueError(IGNORES_Y)
        return tapped(value, zeros)

    def _fused(
        self, y: Tensor, batch_axes: int, call: Call, arguments: Arguments
    ) -> tuple[Tensor, Derivatives] | None:
        """The loss's own derivatives, if it offers them for this call."""
        if not self._is_fused or self._output_dims != y.ndim - batch_axes:
            return None
        loss_fn: Any = self.loss_fn
        if self._needs_hessian and call.shape[1] > DENSE_LIMIT and not getattr(loss_fn, "matrix_free", False):
            return None
        offer = loss_fn.derivatives(y.detach(), *arguments[0], **arguments[1])
        if offer is None:
            return None
        losses, gradient, hessian = offer

        def derive(upstream: Scalar) -> tuple[Tensor, HessianSum]:
            return gradient.reshape(call.shape).double(), hessian

        return reduce_losses(losses, y.shape[:batch_axes], self._stepper.reduction), derive

    def _traced(
        self, y: Tensor, batch_axes: int, call: Call, arguments: Arguments
    ) -> tuple[Tensor, Derivatives]:
        """The loss on a leaf of its own, evaluated once, so that all derivatives share its random draws."""
        leaf = y.detach().requires_grad_()
        value = self._evaluate(leaf.clone(), batch_axes, arguments)
        graph = inspect_graph(value, leaf)
        if not graph.uses_y:
            raise ValueError(IGNORES_Y)
        count = call.shape[0] if self._stepper.reduction == "mean" else 1

        def derive(upstream: Scalar) -> tuple[Tensor, HessianSum | None]:
            # float16 needs the GradScaler's factor, or small gradients underflow.
            seed = where(upstream == 0, 1.0, upstream) if leaf.dtype == torch.float16 else 1.0
            gradient = differentiate(
                value, leaf, torch.ones_like(value) * seed, graph, twice=self._needs_hessian
            )
            rows = gradient.detach().reshape(call.shape).double() * (count / seed)
            if not self._needs_hessian:
                return rows, None
            return rows, AutogradHessian(
                gradient, leaf, graph, scale=count / seed, shape=call.shape, mask=call.mask
            )

        return (value if graph.has_parameters else value.detach()), derive


def _ordinary(argument: Any) -> Any:
    """Autograd refuses tensors that were made in inference mode."""
    return argument.clone() if isinstance(argument, Tensor) and argument.is_inference() else argument
