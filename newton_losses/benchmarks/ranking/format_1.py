"""Finishes a command that left a checkpoint of format 1, in the way that it began."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..storage import load_checkpoint
from ..task import Run, Training
from ..training import checkpoint_path
from .data import Documents, checksum
from .losses import LOSSES
from .rank_task import RankTask
from .scorer import Scorer


def as_begun(task: RankTask, trainings: Sequence[Training], folder: Path) -> RankTask:
    """`task`, unless `folder` holds a checkpoint of format 1 from the same command.

    That command has its own scaling and no cutoff in its loss, for all of its runs, so that they compare.
    They keep their settings, and so their place in the results, apart from new runs.
    """
    settings = dict(task.settings)
    k, *other_cutoffs = settings.pop("cutoffs")
    if other_cutoffs or "validation" in settings["checksums"] or not any(folder.glob("checkpoint-*.pt")):
        return task
    begun = copy.copy(task)
    checksums = [_checksum(file) for file in task.files.values() if file is not None]
    begun.settings = settings | {"checksums": checksums, "k": k}
    paths = (checkpoint_path(folder, Run.of(begun, training)) for training in trainings)
    if (path := next(filter(Path.exists, paths), None)) is None:
        return task
    begun.loss = LOSSES[settings["loss"]](settings["method"], settings["temperature"], None)
    begun.use_scaling(Scorer.from_state(load_checkpoint(path)["model"]).scaling)
    return begun


def _checksum(documents: Documents) -> int:
    features = documents.features
    with np.errstate(over="ignore"):
        values = features.data.astype(np.float32)
    indices, ends = (x.astype(np.int32) for x in (features.indices, features.indptr))
    return checksum(values, indices, ends, documents.labels, documents.query_ids)
