"""The trainers of transformers and sentence-transformers, each taking a loss of scores as `loss=`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._cross_encoder import CrossEncoderTrainer
    from ._sentence_transformer import SentenceTransformerTrainer, SimilarityLoss
    from ._transformers import Trainer

__all__ = ["CrossEncoderTrainer", "SentenceTransformerTrainer", "SimilarityLoss", "Trainer"]

# Loaded at first use, so that `Trainer` does not need sentence-transformers.
_MODULES = {
    "CrossEncoderTrainer": "._cross_encoder",
    "SentenceTransformerTrainer": "._sentence_transformer",
    "SimilarityLoss": "._sentence_transformer",
    "Trainer": "._transformers",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(_MODULES[name], __name__), name)
    except ModuleNotFoundError as error:
        if error.name is None:  # transformers reports any failure of its own imports so
            raise
        raise ModuleNotFoundError(
            f"{name} needs {error.name}: pip install 'newton-losses[huggingface]'", name=error.name
        ) from error
