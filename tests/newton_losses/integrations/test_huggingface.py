"""The real trainers, on tiny random models."""

import copy
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import sentence_transformers as st
import torch
import transformers as hf
from datasets import Dataset
from safetensors.torch import load_file
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss, MultipleNegativesRankingLoss
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss

from newton_algorithms import NDCGLoss, SpearmanLoss
from newton_losses import NewtonLoss
from newton_losses.integrations.huggingface import (
    CrossEncoderTrainer,
    SentenceTransformerTrainer,
    SimilarityLoss,
    Trainer,
)

ROOT = Path(__file__).parents[3]
WORDS = ["facts", "about", "in", "you", "pay", "with", "the", "capital", "of", "is"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
ARGUMENTS = {
    Trainer: hf.TrainingArguments,
    CrossEncoderTrainer: st.CrossEncoderTrainingArguments,
    SentenceTransformerTrainer: st.SentenceTransformerTrainingArguments,
}
# A step then subtracts the gradient itself.
PLAIN_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}


def bert(kind=hf.BertForSequenceClassification, labels=1, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = hf.BertConfig(vocab_size=len(VOCABULARY), initializer_range=0.5, **sizes, **dropouts)
    config.num_labels = labels
    return kind(config)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A model card would look its base model up."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A reranker and an encoder, saved as a model hub has them."""
    folder = tmp_path_factory.mktemp("models")
    for name, kind in {"reranker": hf.BertForSequenceClassification, "encoder": hf.BertModel}.items():
        bert(kind, 1 if name == "reranker" else 2).save_pretrained(folder / name)
        hf.BertTokenizer({word: i for i, word in enumerate(VOCABULARY)}).save_pretrained(folder / name)
    return {name: str(folder / name) for name in ("reranker", "encoder")}


def build(kind, model, rows, loss, out, **options):
    defaults = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": "none"}
    return kind(model, ARGUMENTS[kind](str(out), **defaults | options), train_dataset=rows, loss=loss)


def assert_steps_along(trainer, expected_loss):
    """One step of the trainer follows the gradient of `expected_loss(model)`."""
    reference = copy.deepcopy(trainer.model)
    (value := expected_loss(reference)).backward()
    assert trainer.train().training_loss == pytest.approx(value.item(), rel=1e-4)
    steps = [
        (a - b).detach() for a, b in zip(reference.parameters(), trainer.model.parameters(), strict=True)
    ]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in reference.parameters()]
    assert max(x.abs().max() for x in gradients) > 1e-3
    torch.testing.assert_close(steps, gradients, rtol=1e-3, atol=2e-5)


def as_rows(tokens, labels):
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def draw_tokens(*shape):
    return torch.randint(5, len(VOCABULARY), shape, generator=torch.Generator().manual_seed(1))


def ragged_lists():
    """Seven lists of up to four items."""
    tokens = draw_tokens(7, 4, 5)
    padding = torch.arange(4) >= torch.tensor([4, 2, 3, 4, 2, 3, 4])[:, None]
    return tokens, torch.tensor([2, 0, 1, 0]).expand(7, 4).masked_fill(padding, -100)


def list_by_list(loss, model, tokens, labels):
    losses = [loss(model(x[y >= 0]).logits[:, 0], y[y >= 0]) for x, y in zip(tokens, labels, strict=True)]
    return torch.stack(losses).mean()


def accumulating(steps):
    """Seven samples in one step."""
    return PLAIN_STEP | {"per_device_train_batch_size": 8 // steps, "gradient_accumulation_steps": steps}


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("wrap", [lambda loss: loss, NewtonLoss])
def test_accumulated_lists_have_the_gradient_of_their_mean(tmp_path, steps, wrap):
    tokens, labels = ragged_lists()
    rows = as_rows(tokens, labels)
    rows[6:] = as_rows(tokens[6:], torch.full((1, 4), -100))  # all padding, so it does not count
    trainer = build(Trainer, bert(), rows, wrap(NDCGLoss()), tmp_path, **accumulating(steps))
    assert_steps_along(trainer, lambda model: list_by_list(NDCGLoss(), model, tokens[:6], labels[:6]))


@pytest.mark.parametrize("kind", ["classes", "tokens", "causal", "choices", "regression"])
def test_the_models_own_loss_is_reproduced(tmp_path, kind):
    tokens, loss = draw_tokens(7, 6), cross_entropy
    sparse = tokens.masked_fill(torch.arange(6) >= torch.arange(7)[:, None], -100)
    if kind == "classes":
        model, labels = bert(labels=3), torch.tensor([0, 1, 2, -100, 1, 2, 0])
    elif kind == "tokens":
        model, labels = bert(hf.BertForTokenClassification, len(VOCABULARY)), sparse
    elif kind == "causal":
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = hf.GPT2Config(vocab_size=len(VOCABULARY), n_embd=8, n_layer=1, n_head=1, **dropouts)
        model, labels = hf.GPT2LMHeadModel(config), sparse
    elif kind == "choices":
        model, tokens, labels = bert(hf.BertForMultipleChoice), draw_tokens(7, 3, 6), torch.arange(7) % 3
    else:
        model, labels, loss = bert(), torch.randn(7), mse_loss
    trainer = build(Trainer, model, as_rows(tokens, labels), loss, tmp_path, **accumulating(4))
    assert_steps_along(trainer, lambda model: model(tokens, labels=labels).loss)


@pytest.mark.parametrize("padded", [False, True])
def test_lists_that_a_collator_has_flattened(tmp_path, padded):
    tokens, labels = ragged_lists()

    def collate(rows):
        batch = hf.default_data_collator(rows)
        items = batch["input_ids"].flatten(0, 1) if padded else batch["input_ids"][batch["labels"] >= 0]
        return batch | {"input_ids": items}

    trainer = build(Trainer, bert(), as_rows(tokens, labels), NDCGLoss(), tmp_path, **accumulating(2))
    trainer.data_collator = collate
    assert_steps_along(trainer, lambda model: list_by_list(NDCGLoss(), model, tokens, labels))


def test_evaluation_gives_the_mean_loss_and_each_lists_scores(tmp_path):
    (tokens, labels), loss = ragged_lists(), NewtonLoss(NDCGLoss())
    state, rows = loss.get_extra_state(), as_rows(tokens, labels)
    trainer = build(Trainer, bert(), rows, loss, tmp_path, per_device_eval_batch_size=3, **accumulating(4))
    result, real = trainer.predict(rows), labels >= 0
    with torch.no_grad():
        expected = list_by_list(NDCGLoss(), trainer.model, tokens, labels).item()
        scores = trainer.model(tokens[real]).logits[:, 0]
    assert result.metrics["test_loss"] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(torch.from_numpy(result.predictions)[real], scores)
    assert torch.equal(loss.get_extra_state(), state)


def sentences(count, seed):
    picks = torch.randint(len(WORDS), (count, 4), generator=torch.Generator().manual_seed(seed))
    return [" ".join(WORDS[i] for i in row) for row in picks]


def text_lists():
    sizes = [4, 2, 3, 1, 2, 3, 4]
    texts = [sentences(size, seed) for seed, size in enumerate(sizes)]
    labels = [[2, 0, 1, 0][:size] for size in sizes]
    return Dataset.from_dict({"query": sentences(7, 9), "texts": texts, "labels": labels})


@pytest.mark.parametrize("steps", [4, 8])
def test_a_cross_encoder_has_the_gradient_of_the_mean_over_queries(tmp_path, folders, steps):
    def expected(model):
        total = 0
        for row in text_lists():
            if len(row["texts"]) > 1:
                logits = model(model.preprocess([(row["query"], text) for text in row["texts"]]))["scores"]
                total += NDCGLoss()(logits.flatten(), torch.tensor(row["labels"]))
        return total / 7

    model, loss = st.CrossEncoder(folders["reranker"]), NewtonLoss(NDCGLoss())
    trainer = build(CrossEncoderTrainer, model, text_lists(), loss, tmp_path, **accumulating(steps))
    assert_steps_along(trainer, expected)


def text_columns(rows, columns, **labels):
    return Dataset.from_dict({f"text_{i}": sentences(rows, i) for i in range(columns)} | labels)


@pytest.mark.parametrize("columns", [2, 3])
def test_in_batch_negatives_accumulate_like_the_librarys_own(tmp_path, folders, columns):
    results = []
    for kind in (st.SentenceTransformerTrainer, SentenceTransformerTrainer):
        model = st.SentenceTransformer(folders["encoder"])
        loss = NewtonLoss(cross_entropy) if kind in ARGUMENTS else MultipleNegativesRankingLoss(model)
        args = st.SentenceTransformerTrainingArguments(str(tmp_path), use_cpu=True, **accumulating(4))
        kind(model, args, train_dataset=text_columns(7, columns), loss=loss).train()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("labels", [[0.1, 0.9, 0.4, 0.6], [[1.0, 0.0], [0.0, 2.0], [2.0, 1.0], [0.0, 1.0]]])
def test_graded_similarities(tmp_path, folders, labels):
    grades = torch.tensor(labels)
    rows, loss = text_columns(4, grades.ndim + 1, label=labels), SpearmanLoss("neural_sort", temperature=5.0)

    def expected(model):
        query, *texts = (
            model(model.preprocess(list(rows[name])))["sentence_embedding"] for name in rows.column_names[:-1]
        )
        return loss(20 * torch.stack([cosine_similarity(query, x) for x in texts], 1).squeeze(1), grades)

    model = st.SentenceTransformer(folders["encoder"])
    assert_steps_along(build(SentenceTransformerTrainer, model, rows, loss, tmp_path, **PLAIN_STEP), expected)


def stateful_loss():
    """Its wrapper's state and its temperature both change the run."""
    return NewtonLoss(NDCGLoss(method="neural_sort", temperature=nn.Parameter(torch.tensor(2.0))), "hessian")


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_a_resumed_run_continues_exactly_and_the_model_has_no_extra_key(tmp_path, folders, kind):
    def run(out, checkpoint=None):
        loss = given = stateful_loss()
        if kind is Trainer:
            model, rows = bert(dropout=0.1), as_rows(*ragged_lists())
        elif kind is CrossEncoderTrainer:
            model, rows = st.CrossEncoder(folders["reranker"]), text_lists()
        else:  # the loss is found in a dict, and inside another; the last batch is one pair
            model, rows = st.SentenceTransformer(folders["encoder"]), {"pairs": text_columns(7, 2)}
            given = {"pairs": MatryoshkaLoss(model, SimilarityLoss(model, loss), [8, 4])}
        model.save_pretrained(tmp_path / "untrained")
        options = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "learning_rate": 0.01}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        build(kind, model, rows, given, tmp_path / out, **options).train(checkpoint)
        return load_file(tmp_path / out / "checkpoint-5/model.safetensors"), loss.state_dict()

    whole, resumed = run("whole"), run("resumed", str(tmp_path / "whole/checkpoint-3"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert whole[1]["loss_fn.temperature"] != 2
    assert not torch.equal(whole[1]["_extra_state"], stateful_loss().get_extra_state())
    assert whole[0].keys() == load_file(tmp_path / "untrained/model.safetensors").keys()


def test_a_stored_state_of_format_1_opens_and_a_damaged_or_foreign_one_is_named(tmp_path):
    fixture = ROOT / "tests/fixtures/trainer-format-1/loss_state_0.pt"
    rows, options = as_rows(*ragged_lists()), {"max_steps": 1, "save_strategy": "steps"}
    build(Trainer, bert(), rows, stateful_loss(), tmp_path, **options).train()

    def resume(content, loss):
        (tmp_path / "checkpoint-1/loss_state_0.pt").write_bytes(content)
        build(Trainer, bert(), rows, loss, tmp_path, **options).train(resume_from_checkpoint=True)
        return loss

    content, stored = fixture.read_bytes(), torch.load(fixture)["losses"]
    restored = resume(content, stateful_loss()).state_dict()
    torch.testing.assert_close({f"0.loss.{name}": x for name, x in restored.items()}, dict(stored))
    for damaged in (content[:-100], content[:1000] + bytes(500) + content[1500:]):
        with pytest.raises(ValueError, match=r"loss_state_0\.pt is damaged"):
            resume(damaged, stateful_loss())
    with pytest.raises(ValueError, match="another loss"):
        resume(content, stateful_loss().loss_fn)


def test_each_trial_of_a_search_starts_the_loss_afresh(tmp_path):
    args = hf.TrainingArguments(str(tmp_path), use_cpu=True, save_strategy="no", **PLAIN_STEP)
    rows = as_rows(*ragged_lists())
    trainer = Trainer(model_init=lambda: bert(), args=args, train_dataset=rows, loss=stateful_loss())
    assert trainer.train().training_loss == trainer.train().training_loss


def test_bad_input_is_named(tmp_path, folders):
    tokens = draw_tokens(4, 5)
    for model, labels, loss, message in [
        (bert(), torch.rand(4), NewtonLoss(NDCGLoss()), r"logits \(4, 1\).*each list one item"),
        (bert(labels=3), torch.rand(4, 2), NDCGLoss(), r"labels \(4, 2\) do not fit logits \(4, 3\)"),
        (bert(labels=3), torch.rand(4, 3), NDCGLoss(reduction="sum"), "reduction='mean'"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(Trainer, model, as_rows(tokens, labels), loss, tmp_path).train()
    with pytest.raises(TypeError, match="instance"):
        build(Trainer, bert(), [], NDCGLoss, tmp_path)
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        build(Trainer, bert(), [], NDCGLoss(), tmp_path, label_smoothing_factor=0.1)
    pairs, model = text_columns(2, 2, label=[0.0, 1.0]), st.CrossEncoder(folders["reranker"])
    with pytest.raises(ValueError, match="a list of texts"):
        build(CrossEncoderTrainer, model, pairs, NDCGLoss(), tmp_path).train()


def test_the_example_learns(tmp_path, folders):
    fine_tune = runpy.run_path(str(ROOT / "examples/rerank.py"))["fine_tune"]
    before, after = fine_tune(folders["reranker"], str(tmp_path), learning_rate=0.01)
    assert after > before
    assert st.CrossEncoder(str(tmp_path)).num_labels == 1


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_the_manuals_code_runs(tmp_path, folders, monkeypatch):
    page = (ROOT / "docs/huggingface.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```py\n(.*?)^```", page, re.M | re.S))
    code = re.sub(r'"cross-encoder/.*?"', lambda _: repr(folders["reranker"]), code)
    code = re.sub(r'"(sentence-transformers|distilbert)/.*?"', lambda _: repr(folders["encoder"]), code)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert len(list(tmp_path.glob("runs/*/checkpoint-*/loss_state_0.pt"))) == 3


def test_two_processes_give_the_gradient_of_one(tmp_path):
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    script = Path(__file__).with_name("in_processes.py")
    subprocess.run([sys.executable, "-m", *torchrun.split(), script, tmp_path], check=True, env=environment)
    expected = runpy.run_path(str(script))["one_step"](tmp_path / "alone", 8, 1)
    for process in (0, 1):
        for found in torch.load(tmp_path / f"{process}.pt"):
            torch.testing.assert_close(found, expected)
    assert len(list(tmp_path.glob("checkpoint-1/loss_state_*.pt"))) == 2
