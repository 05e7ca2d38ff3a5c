"""A trained scorer's file, and which scorer of a folder is `model.pt`."""

import hashlib
from pathlib import Path
from typing import Any

from torch import nn

from ..storage import checkpoint_bytes, folder_lock, load_checkpoint, save_bytes
from ..study.runner import validation_score
from ..task import Run
from .scorer import Scorer


def load_scorer(path: Path) -> Scorer:
    state = load_checkpoint(path).get("scorer")
    if state is None:
        raise ValueError(f"{path} is not a model that `newton-losses rank` saved")
    return Scorer.from_state(state)


def save_scorer(folder: Path, scorer: nn.Module, run: Run) -> str:
    """Save as `model.pt`, unless that validated better on the same data. The other one gets another name.

    Returns what happened, in words for the user.
    """
    path, score = folder / "model.pt", validation_score(run)
    checksums = run.task["checksums"]
    if isinstance(checksums, dict):  # format 1 has a list
        checksums = {name: value for name, value in checksums.items() if name != "test"}
    validation = {"checksums": checksums, "metric": run.metric, "score": score}
    settings = {"task": run.task, "training": run.training}
    content = checkpoint_bytes({"scorer": scorer.state_dict(), "validation": validation, **settings})
    summary = f"curvature {run.label}, validation {run.metric} {score:.4f}"
    with folder_lock(folder):
        earlier = path.read_bytes() if path.exists() else content
        if earlier == content:
            save_bytes(path, content)
            return f"{path} ({summary})"
        if (to_beat := _comparable_score(path, validation)) is not None and to_beat > score:
            return (
                f"{_set_aside(folder, content)} ({summary}). {path} stays, as it validated at {to_beat:.4f}"
            )
        kept = _set_aside(folder, earlier)
        save_bytes(path, content)
        return f"{path} ({summary}). The earlier one is now {kept}"


def _comparable_score(path: Path, validation: dict[str, Any]) -> float | None:
    try:
        stored = load_checkpoint(path).get("validation", {})
    except ValueError:  # a file that we cannot read is kept like any other
        return None
    same = all(stored.get(name) == validation[name] for name in ("checksums", "metric"))
    return stored["score"] if same else None


def _set_aside(folder: Path, content: bytes) -> Path:
    path = folder / f"model-{hashlib.sha256(content).hexdigest()[:12]}.pt"
    save_bytes(path, content)
    return path
