"""torch's eigensolvers, for batches of any size."""

import math

import torch
from torch import Tensor

_LARGEST_BATCH = 16_384  # cuSOLVER's batched solver is reported to fail above about 32,000 matrices
_LITTLE_WORK = 2**21  # matrices × n³
# Before 2.12, torch hands cuSOLVER the matrices larger than this one at a time, a millisecond or more each.
_LARGEST_BATCHED = 32 if torch.__version__ < "2.12" else math.inf
_LARGEST_FOR_HOST = 256


def is_quicker_on_host(A: Tensor) -> bool:
    """Whether a round trip beats cuSOLVER. Its caller waits for the device in either case."""
    n = A.shape[-1]
    return A.is_cuda and (A.numel() * n <= _LITTLE_WORK or _LARGEST_BATCHED < n <= _LARGEST_FOR_HOST)


def _needs_splitting(A: Tensor) -> bool:
    return not A.is_cpu and A.shape[:-2].numel() > _LARGEST_BATCH


def torch_eigh(A: Tensor) -> tuple[Tensor, Tensor]:
    if not _needs_splitting(A):
        return torch.linalg.eigh(A)
    values, vectors = zip(*map(torch.linalg.eigh, A.flatten(0, -3).split(_LARGEST_BATCH)), strict=True)
    return torch.cat(values).view(A.shape[:-1]), torch.cat(vectors).view(A.shape)


def torch_eigvalsh(A: Tensor) -> Tensor:
    if not _needs_splitting(A):
        return torch.linalg.eigvalsh(A)
    parts = A.flatten(0, -3).split(_LARGEST_BATCH)
    return torch.cat([torch.linalg.eigvalsh(part) for part in parts]).view(A.shape[:-1])


def in_rows(A: Tensor, vectors: bool) -> tuple[Tensor, Tensor]:
    """The eigenvalues, and the eigenvectors as rows, which have length zero unless `vectors`."""
    if not vectors:
        return torch_eigvalsh(A), A.new_empty((*A.shape[:-1], 0))
    values, columns = torch_eigh(A.mT)  # LAPACK reads and writes by columns
    return values, columns.mT.contiguous()
