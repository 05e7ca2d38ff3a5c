"""The wrapper."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._attach import Derivatives, attach
from ._autograd import AutogradHessians, differentiate
from ._call import IGNORES_Y, Call, Gradients, own_copy
from ._contract import mask_position, own_reduction, reduce_losses, resolve_reduction
from ._core.precision import cast_like, to_float64
from ._curvature import CURVATURES
from ._graph import inspect_graph
from ._hessians import FusedHessians
from ._module import NewtonModule
from ._protocol import HessianProducts, offers_derivatives
from ._redirect import redirect, report_loss
from ._scalars import Scalar, nonzero_size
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

    _lacks_products = False  # only an evaluation of a `FusedLoss` can tell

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
        arguments = args, kwargs
        call = self._call(y, arguments, self.training)
        if not (y.requires_grad and torch.is_grad_enabled()):
            return self._evaluate(y, call, arguments)
        if not torch.compiler.is_compiling():
            return self._forward(y, call, arguments)
        if self._needs_hessian or call.reduction == "none":  # a compiled graph cannot be differentiated twice
            return torch.compiler.disable(self._forward)(y, call, arguments)
        return self._redirected(y, call, arguments)

    def target(self, y: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """The detached z* = y − d, from this process's batch alone. Changes no state."""
        with torch.inference_mode(False), torch.enable_grad():
            arguments = tuple(map(_ordinary, args)), {name: _ordinary(x) for name, x in kwargs.items()}
            call = self._call(y, arguments, False)
            y = _ordinary(y.detach())
            value, derive = self._fused(y, call, arguments) or self._traced(y, call, arguments)
            with torch.no_grad():
                call.loss = value.detach()
                directions = self._stepper.directions(call, derive(1.0).beside_float64())
                return cast_like(to_float64(y) - directions.reshape(y.shape), y)

    def _call(self, y: Tensor, arguments: Arguments, training: bool) -> Call:
        batch_axes, reduction = self._batch_axes(y, self._output_dims), self.reduction
        if "reduction" in arguments[1]:  # torch's functional losses take it as an argument
            reduction = resolve_reduction(arguments[1]["reduction"], self._requested_reduction)
        # Automatic damping needs no mask: it leaves every zero in the gradient a zero.
        mask = None if self._stepper.damping is None else self._mask(y, arguments)
        return Call(y.shape, batch_axes, reduction, training, mask)

    def _forward(self, y: Tensor, call: Call, arguments: Arguments) -> Tensor:
        evaluation = self._fused(y, call, arguments)
        if evaluation is None and call.reduction != "none" and not self._wants_hessians(call):
            return self._redirected(y, call, arguments)
        value, derive = evaluation or self._traced(y, call, arguments)
        return attach(y, value, self._stepper, call, derive)

    def _wants_hessians(self, call: Call) -> bool:
        if self._stepper.damping is None:
            return call.training and self._stepper.state.rule.wants_hessians
        return self._needs_hessian

    def _evaluate(self, y: Tensor, call: Call, arguments: Arguments) -> Tensor:
        return reduce_losses(self.loss_fn(y, *arguments[0], **arguments[1]), call.batch_shape, call.reduction)

    def _mask(self, y: Tensor, arguments: Arguments) -> Tensor | None:
        args, kwargs = arguments
        position = self._mask_position
        mask = args[position] if position is not None and position < len(args) else kwargs.get("mask")
        if not isinstance(mask, Tensor):
            return None
        fits = mask.ndim == y.ndim and all(a in (1, b) for a, b in zip(mask.shape, y.shape, strict=True))
        fits = fits or (self._output_dims is not None and mask.shape == y.shape[y.ndim - mask.ndim :])
        return mask.bool().expand(y.shape) if fits else None

    def _redirected(self, y: Tensor, call: Call, arguments: Arguments) -> Tensor:
        """The loss, with its ordinary backward pass supplying the gradients."""
        copy, zeros = redirect(y, self._stepper, call, sees_loss=True)
        value = self._evaluate(copy, call, arguments)
        if not value.requires_grad:
            raise ValueError(IGNORES_Y)
        return report_loss(value, zeros, call)

    def _fused(self, y: Tensor, call: Call, arguments: Arguments) -> tuple[Tensor, Derivatives] | None:
        """The loss's own derivatives, if it offers them for this call."""
        if not self._is_fused or self._output_dims != len(call.output_shape):
            return None
        solves = self._needs_hessian and self._stepper.damping is not None
        needs_products = solves and call.rows[1] > _LARGEST_FUSED_MATRIX
        if needs_products and self._lacks_products:
            return None
        loss_fn: Any = self.loss_fn
        y = y.detach()
        offer = loss_fn.derivatives(y, *arguments[0], **arguments[1])
        if offer is None:
            return None
        losses, gradient, hessians = offer
        if needs_products and not isinstance(hessians, HessianProducts):
            self._lacks_products = True
            return None
        rows = call.as_rows(gradient)
        gradients = Gradients(rows, 1.0, lambda: FusedHessians(hessians, rows), y)
        return reduce_losses(losses, call.batch_shape, call.reduction), lambda _: gradients

    def _traced(self, y: Tensor, call: Call, arguments: Arguments) -> tuple[Tensor, Derivatives]:
        """The loss on a leaf of its own, evaluated once, so that all derivatives share its random draws."""
        leaf = y.detach().requires_grad_()
        value = self._evaluate(own_copy(leaf), call, arguments)
        graph, twice = inspect_graph(value, leaf), self._wants_hessians(call)
        if not graph.uses_y:
            raise ValueError(IGNORES_Y)

        def derive(weights: Scalar) -> Gradients:
            weights = weights if value.ndim else nonzero_size(weights)
            # A GradScaler's factor goes through the loss, or small float16 gradients would underflow.
            seed, unit = torch.ones_like(value) * weights, call.divisor / (1.0 if value.ndim else weights)
            gradient = differentiate(value, leaf, seed, graph, twice=twice)
            hessians = partial(AutogradHessians, gradient, leaf, graph, scale=unit, shape=call.rows)
            return Gradients(call.as_rows(gradient.detach()), unit, hessians if twice else None, leaf)

        return (value if graph.has_parameters else value.detach()), derive


def _ordinary(argument: Any) -> Any:
    """Autograd refuses tensors that were made in inference mode."""
    return argument.clone() if isinstance(argument, Tensor) and argument.is_inference() else argument
