"""Fine-tunes a pretrained cross-encoder for NDCG. Needs the huggingface extra.

The task is made up: a country's currency is wanted first and its capital next, which the query does not say.
"""

import argparse
import random

import numpy as np
from datasets import Dataset
from sentence_transformers import CrossEncoder, CrossEncoderTrainingArguments
from sklearn.metrics import ndcg_score

from newton_algorithms import NDCGLoss
from newton_losses import NewtonLoss
from newton_losses.integrations.huggingface import CrossEncoderTrainer

COUNTRIES = {
    "Japan": ("Tokyo", "yen"),
    "India": ("New Delhi", "rupee"),
    "Mexico": ("Mexico City", "peso"),
    "Poland": ("Warsaw", "zloty"),
    "Thailand": ("Bangkok", "baht"),
    "Kenya": ("Nairobi", "shilling"),
    "Norway": ("Oslo", "krone"),
    "Turkey": ("Ankara", "lira"),
    "Hungary": ("Budapest", "forint"),
    "Nigeria": ("Abuja", "naira"),
    "Peru": ("Lima", "sol"),
    "Vietnam": ("Hanoi", "dong"),
}


def make_queries(countries: list[str]) -> Dataset:
    """Each row has a query, a list of texts of any length, and their grades."""
    rows, draw = [], random.Random(0)
    for country in countries:
        capital, currency = COUNTRIES[country]
        graded = {
            f"In {country} you pay with the {currency}.": 2,
            f"The capital of {country} is {capital}.": 1,
        }
        for other in draw.sample([name for name in countries if name != country], draw.randint(1, 3)):
            graded[f"There are many facts about {country} and {other}."] = 0
        rows.append(
            {"query": f"facts about {country}", "texts": list(graded), "labels": list(graded.values())}
        )
    return Dataset.from_list(rows)


def mean_ndcg(model: CrossEncoder, queries: Dataset) -> float:
    def ndcg(row: dict) -> float:
        scores = model.predict([(row["query"], text) for text in row["texts"]])
        return ndcg_score([np.exp2(row["labels"]) - 1], [scores])

    return float(np.mean([ndcg(row) for row in queries]))


def fine_tune(name: str, out: str, steps: int = 20, learning_rate: float = 2e-5) -> tuple[float, float]:
    """Save the model in `out`, and return NDCG on other countries before and after."""
    model, countries = CrossEncoder(name), list(COUNTRIES)
    training, test = make_queries(countries[:8]), make_queries(countries[8:])
    before = mean_ndcg(model, test)
    args = CrossEncoderTrainingArguments(
        out,
        max_steps=steps,
        learning_rate=learning_rate,
        per_device_train_batch_size=4,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    trainer = CrossEncoderTrainer(model, args, train_dataset=training, loss=NewtonLoss(NDCGLoss()))
    trainer.train()
    trainer.save_model()
    return before, mean_ndcg(model, test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--out", default="runs/rerank")
    options = parser.parse_args()
    print("Test NDCG: {:.3f} before, {:.3f} after".format(*fine_tune(options.model, options.out)))
