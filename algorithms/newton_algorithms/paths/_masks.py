"""Builds 0/1 masks from the places of their ones."""

import math

import numpy as np
import torch
from torch import Tensor


def build_masks(places: np.ndarray, shape: tuple[int, ...], *, sparse: bool) -> Tensor:
    """`places` index the flattened masks, in any order and with any repeats."""
    if not sparse:
        return torch.zeros(math.prod(shape)).index_fill_(0, torch.as_tensor(places), 1).view(shape)
    indices = torch.as_tensor(np.stack(np.unravel_index(np.unique(places), shape)))
    ones = torch.ones(indices.shape[1])
    return torch.sparse_coo_tensor(indices, ones, shape, is_coalesced=True, check_invariants=False)
