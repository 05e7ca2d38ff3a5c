"""Automatic damping for the Hessian: d = Pg, with P from the Hessians of earlier batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._guard import Guard
from .._scalars import Condition, Scalar, as_tensor, beside, where
from ._basis import Preconditioner, axes_of
from ._gains import LEAST_CURVATURE
from ._measurement import PARTS, Measurement
from ._problem import Problem, Solution
from ._spectrum import Spectrum

# A Hessian-vector product costs about as much as a step's loss and gradient.
_STEPS_PER_PRODUCT = 3
_LEAST_INTERVAL = 32
# After a probe has found nothing to correct.
_IDLE_INTERVAL = 128
# Outputs of another shape replace the known one after this many steps in a row.
_PATIENCE = 32


class RunningHessian(NamedTuple):
    """Refreshed at intervals that follow from the work of the last refresh, so that runs repeat.

    Attributes:
        wait: Steps until the next refresh.
        mismatches: Steps in a row whose outputs had another shape than the spectrum's.
        preconditioner: None stands for the identity.
        least_wait: What the host knows of `wait` without asking the device. Not stored.
    """

    wait: Scalar = 0.0
    mismatches: int = 0
    spectrum: Spectrum | None = None
    preconditioner: Preconditioner | None = None
    least_wait: float = 0.0

    @property
    def wants_hessians(self) -> bool:
        return self.least_wait <= 0

    def step(self, problem: Problem, guard: Guard, learn: Condition) -> tuple[Solution, "RunningHessian"]:
        rows, spectrum = problem.rows, self.spectrum
        matches = spectrum is None or spectrum.basis.axes == axes_of(problem.shape)
        if matches and self.preconditioner is not None:
            rows = self.preconditioner(rows).masked_fill_(rows == 0, 0)  # padding gets no gradient
        scale = 0.0 if spectrum is None else spectrum.scale
        solution = Solution(
            rows,
            LEAST_CURVATURE * scale,
            lambda: torch.empty(0, device="cpu") if spectrum is None else spectrum.mean * scale,
        )
        if learn is False:
            return solution, self
        if matches:
            return solution, self._advanced(problem, learn)
        if self.mismatches < _PATIENCE:
            return solution, self._replace(mismatches=self.mismatches + 1)
        return solution, RunningHessian()

    def _advanced(self, problem: Problem, learn: Condition) -> "RunningHessian":
        wait, least_wait = beside(self.wait, problem.total), self.least_wait
        if least_wait <= 0 and not problem.rows.is_meta:
            least_wait = float(wait)
            if least_wait <= 0 and problem.hessians is not None and learn:
                return self._refreshed(problem)
        return RunningHessian(
            where(learn, wait - 1, wait), 0, self.spectrum, self.preconditioner, least_wait - 1
        )

    def _refreshed(self, problem: Problem) -> "RunningHessian":
        axes = axes_of(problem.shape)
        spectrum = self.spectrum or Spectrum.unknown(axes, problem.rows.device)
        measurement = Measurement(problem, axes)
        if not measurement.is_promising(spectrum.lone_image):
            return _waiting(_IDLE_INTERVAL - 1, spectrum.idle())
        if measurement.lone_image is not None and not spectrum.batches:
            # One sample cannot show that the curvature is erratic, and four costly refreshes would follow.
            return _waiting(0, spectrum._replace(mean=measurement.lone_image))
        spectrum = spectrum.after(problem, measurement)
        interval = (
            max(_LEAST_INTERVAL, _STEPS_PER_PRODUCT * measurement.work) if spectrum.parts >= PARTS else 1
        )
        return _waiting(interval - 1, spectrum)

    def pack(self) -> Tensor:
        if self.spectrum is None:
            return torch.empty(0, dtype=torch.float64, device="cpu")
        return torch.cat([as_tensor((float(self.wait), self.mismatches), "cpu"), self.spectrum.pack()])

    def unpack(self, packed: Tensor) -> "RunningHessian":
        if not len(packed):
            return RunningHessian()
        wait, mismatches = packed[:2].tolist()
        return _waiting(wait, Spectrum.unpack(packed[2:]))._replace(mismatches=int(mismatches))

    def from_format_1(self, steps: float, mean_square: float) -> "RunningHessian":
        return RunningHessian()


def _waiting(steps: float, spectrum: Spectrum) -> RunningHessian:
    preconditioner = Preconditioner(spectrum.basis, spectrum.gains) if (spectrum.gains != 1).any() else None
    return RunningHessian(float(steps), 0, spectrum, preconditioner, steps)
