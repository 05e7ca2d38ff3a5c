"""The wrapper."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._autograd import AutogradHessians, differentiate
from ._backward import IGNORES_Y, Attach, Derivatives, Redirect, report_loss
from ._call import Call, Gradients
from ._contract import mask_position, own_reduction, reduce_losses, resolve_reduction
from ._core.precision import cast_like, to_float64
from ._curvature import CURVATURES
from ._graph import inspect_graph
from ._hessians import FusedHessians
from ._module import NewtonModule
from ._protocol import HessianProducts, offers_derivatives
from ._scalars import Scalar
from ._stepper import Stepper

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# With a numeric λ, a loss that can only form its Hessians' matrix is not asked for a larger one.
_LARGEST_FUSED_MATRIX = 2048


class NewtonLoss(NewtonModule):
    """Wraps a loss so that `backward` sends a damped Newton direction to the network.

    For N outputs yᵢ of size m, with losses ℓᵢ and gradients gᵢ, the direction is dᵢ = (C + λI)⁻¹gᵢ. The
    value is the wrapped loss's own. The gradient of row i is dᵢ/N for a mean and dᵢ for a sum. Parameters of
    the loss, and its other arguments, get their ordinary gradient.

    Args:
        loss_fn: Called as `loss_fn(y, *args, **kwargs)`. It returns a loss per sample or per element, or a
            scalar already reduced as `reduction` says.
        curvature: C is the batch's mean Hessian ("hessian"), its mean gᵢgᵢᵀ ("fisher"), or each sample's own
            gᵢgᵢᵀ ("sample_fisher").
        damping: The paper's λ, or "auto", which needs no tuning. Under "auto", "fisher" only caps spikes,
            and "hessian" also corrects the curvature that has been steady over earlier batches.
        reduction: "mean", "sum" or "none". By default the loss's own `reduction`, or else "mean".
        batch_dims: How many leading axes of `y` are the batch. By default 1, or all but the loss's
            `output_dims`.
        indefinite: "abs" takes the absolute value of the Hessian's eigenvalues, so the direction goes
            downhill. "keep" is the published formula, and needs a numeric λ to have any effect.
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
        stepper = Stepper(curvature, damping, indefinite=indefinite, process_group=process_group)
        super().__init__(stepper, resolve_reduction(own_reduction(loss_fn), reduction), batch_dims)
        self.loss_fn = loss_fn
        self._requested_reduction = reduction
        self._output_dims: int | None = getattr(loss_fn, "output_dims", None)
        self._is_fused = offers_derivatives(loss_fn)
        self._mask_position = mask_position(loss_fn)
        self._needs_hessian = CURVATURES[curvature].needs_hessian

    def forward(self, y: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        batch_axes, reduction = self._batch_axes(y, self._output_dims), self._reduction(kwargs)
        if not (torch.is_grad_enabled() and y.requires_grad):
            return self._evaluate(y, batch_axes, reduction, (args, kwargs))
        if not torch.compiler.is_compiling():
            return self._forward(y, batch_axes, reduction, (args, kwargs))
        if self._needs_hessian or reduction == "none":  # a compiled graph cannot be differentiated twice
            return torch.compiler.disable(self._forward)(y, batch_axes, reduction, (args, kwargs))
        return self._redirected(y, batch_axes, reduction, (args, kwargs))

    def target(self, y: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """The detached z* = y − d, from this process's batch alone. Changes no state."""
        batch_axes = self._batch_axes(y, self._output_dims)
        with torch.inference_mode(False), torch.enable_grad():
            y = _ordinary(y.detach())
            arguments = tuple(map(_ordinary, args)), {name: _ordinary(x) for name, x in kwargs.items()}
            call = Call(y.shape, batch_axes, self._reduction(kwargs), False, self._mask(y, arguments))
            value, derive = self._fused(y, call, arguments) or self._traced(y, call, arguments)
            with torch.no_grad():
                call.loss = value.detach()
                directions = self._stepper.directions(call, derive(1.0).beside_float64())
                return cast_like(to_float64(y) - directions.reshape(y.shape), y)

    def _forward(self, y: Tensor, batch_axes: int, reduction: str, arguments: Arguments) -> Tensor:
        call = Call(y.shape, batch_axes, reduction, self.training, self._mask(y, arguments))
        evaluation = self._fused(y, call, arguments)
        if evaluation is None and reduction != "none" and not self._wants_hessians(call):
            return self._redirected(y, batch_axes, reduction, arguments)
        value, derive = evaluation or self._traced(y, call, arguments)
        return Attach.apply(y, value, self._stepper, call, derive)

    def _wants_hessians(self, call: Call) -> bool:
        if self._stepper.damping is None:
            return call.training and self._stepper.state.rule.wants_hessians
        return self._needs_hessian

    def _reduction(self, kwargs: dict[str, Any]) -> str:
        """This call's, since torch's functional losses take it as an argument."""
        if "reduction" not in kwargs:
            return self.reduction
        return resolve_reduction(kwargs["reduction"], self._requested_reduction)

    def _evaluate(self, y: Tensor, batch_axes: int, reduction: str, arguments: Arguments) -> Tensor:
        return reduce_losses(self.loss_fn(y, *arguments[0], **arguments[1]), y.shape[:batch_axes], reduction)

    def _mask(self, y: Tensor, arguments: Arguments) -> Tensor | None:
        if self._stepper.damping is None:  # automatic damping leaves every zero in the gradient a zero
            return None
        args, kwargs = arguments
        position = self._mask_position
        mask = args[position] if position is not None and position < len(args) else kwargs.get("mask")
        if not isinstance(mask, Tensor):
            return None
        fits = mask.ndim == y.ndim and all(a in (1, b) for a, b in zip(mask.shape, y.shape, strict=True))
        fits = fits or (self._output_dims is not None and mask.shape == y.shape[y.ndim - mask.ndim :])
        return mask.bool().expand(y.shape) if fits else None

    def _redirected(self, y: Tensor, batch_axes: int, reduction: str, arguments: Arguments) -> Tensor:
        """The loss, with its ordinary backward pass supplying the gradients."""
        mask, handle = self._mask(y, arguments), self._stepper.handle
        copy, zeros = Redirect.apply(y, mask, handle, batch_axes, reduction, self.training, True)
        value = self._evaluate(copy, batch_axes, reduction, arguments)
        if not value.requires_grad:
            raise ValueError(IGNORES_Y)
        return report_loss(value, zeros)

    def _fused(self, y: Tensor, call: Call, arguments: Arguments) -> tuple[Tensor, Derivatives] | None:
        """The loss's own derivatives, if it offers them for this call."""
        if not self._is_fused or self._output_dims != y.ndim - call.batch_axes:
            return None
        loss_fn: Any = self.loss_fn
        y = y.detach()
        offer = loss_fn.derivatives(y, *arguments[0], **arguments[1])
        if offer is None:
            return None
        losses, gradient, hessians = offer
        solves = self._needs_hessian and self._stepper.damping is not None
        if solves and call.rows[1] > _LARGEST_FUSED_MATRIX and not isinstance(hessians, HessianProducts):
            return None
        rows = gradient if gradient.shape == call.rows else gradient.reshape(call.rows)
        gradients = Gradients(rows, 1.0, lambda: FusedHessians(hessians, rows), y)
        return reduce_losses(losses, y.shape[: call.batch_axes], call.reduction), lambda _: gradients

    def _traced(self, y: Tensor, call: Call, arguments: Arguments) -> tuple[Tensor, Derivatives]:
        """The loss on a leaf of its own, evaluated once, so that all derivatives share its random draws."""
        leaf = y.detach().requires_grad_()
        value = self._evaluate(leaf.clone(), call.batch_axes, call.reduction, arguments)
        graph, twice = inspect_graph(value, leaf), self._wants_hessians(call)
        if not graph.uses_y:
            raise ValueError(IGNORES_Y)

        def derive(weights: Scalar) -> Gradients:
            # A GradScaler's factor goes through the loss, or small float16 gradients would underflow.
            seed, unit = torch.ones_like(value) * weights, call.divisor / (1.0 if value.ndim else weights)
            gradient = differentiate(value, leaf, seed, graph, twice=twice)
            hessians = partial(AutogradHessians, gradient, leaf, graph, scale=unit, shape=call.rows)
            return Gradients(gradient.detach().reshape(call.rows), unit, hessians if twice else None, leaf)

        return (value if graph.has_parameters else value.detach()), derive


def _ordinary(argument: Any) -> Any:
    """Autograd refuses tensors that were made in inference mode."""
    return argument.clone() if isinstance(argument, Tensor) and argument.is_inference() else argument
