import bz2
import gzip
import json
import lzma
import sys

import numpy as np
import pytest
import torch
import typer
from scipy import sparse, stats
from sklearn.datasets import dump_svmlight_file
from typer.testing import CliRunner

from newton_algorithms import NDCGLoss
from newton_losses.benchmarks.cli.rank import rank
from newton_losses.benchmarks.ranking.data import Documents, read_documents
from newton_losses.benchmarks.ranking.numbering import check_numbering
from newton_losses.benchmarks.ranking.rank_task import RankTask, mean_ndcg
from newton_losses.benchmarks.ranking.scaling import QuantileScaling
from newton_losses.benchmarks.ranking.scorer import scorer_input
from newton_losses.benchmarks.storage import load_runs
from newton_losses.benchmarks.task import Training
from newton_losses.benchmarks.training import train

CLEAN = "2 qid:1 1:0.5 3:1\n0 qid:1 2:1\n1 qid:7 1:2\n0 qid:7 3:4\n"
WITHOUT_IDS = CLEAN.replace(" qid:1", "").replace(" qid:7", "")


def run(*arguments):
    app = typer.Typer()
    app.command()(rank)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files))


def graded_rows(queries, value=lambda x, random: 1000 * x, seed=0):
    """Relevance follows feature 2. Feature 3 is constant, and 9 is noise."""
    random = np.random.default_rng(seed)
    return "".join(
        f"{int(4 * x)} qid:{query} 2:{value(x, random)} 3:1 9:{random.normal()}\n"
        for query in range(queries)
        for x in random.random(random.integers(1, 12))
    )


@pytest.mark.parametrize(
    "files",
    [
        {"a": CLEAN},
        {"a": CLEAN.replace("\n", "\r\n")},
        {"a": CLEAN.replace(" ", "\t").rstrip()},
        {"a": ("# café\n\n" + CLEAN.replace("\n", " #docid = 1:2\n \n")).encode("latin-1")},
        {"a": CLEAN.encode("utf-8-sig")},
        {"a.gz": gzip.compress(CLEAN.encode())},
        {"a": WITHOUT_IDS, "a.query": "2\r\n\r\n2"},
        {"a.gz": gzip.compress(WITHOUT_IDS.encode()), "a.query": "2\n2\n"},
        {"a.bz2": bz2.compress(CLEAN.encode())},
        {"a.xz": lzma.compress(CLEAN.encode())},
        {"a": WITHOUT_IDS, "a.group": "2\n2\n"},
        {"a": WITHOUT_IDS, "a.group": "2.000000000000000000e+00 2", "a.query": "2\n2\n"},
        {"a": CLEAN.replace("1:0.5 3:1", "3:1 1:.5")},
        {"a": CLEAN.replace("qid:1", "qid:first").replace("qid:7", "QID:7a")},
        *({"a": CLEAN.replace("2:1", f"1:{x} 2:1")} for x in ("nan", "NaN", "-nan", "NULL", "NA", "?", "")),
    ],
)
def test_files_as_people_save_them(tmp_path, files):
    documents = read_documents(write(tmp_path, files))
    assert documents.features.toarray().tolist() == [[0, 0.5, 0, 1], [0, 0, 1, 0], [0, 2, 0, 0], [0, 0, 0, 4]]
    assert documents.labels.tolist() == [2, 0, 1, 0]
    assert [rows.tolist() for rows in documents.queries()] == [[0, 1], [2, 3]]


def test_a_long_file_with_interleaved_queries(tmp_path):
    text = "".join(f"{row % 2} qid:{row % 3} {1 + row // 2000}:1\n" for row in range(4500))
    documents = read_documents(write(tmp_path, {"a": text}))
    assert documents.features.sum(0).tolist() in ([[0, 2000, 2000, 500]], [0, 2000, 2000, 500])
    assert [rows.tolist() for rows in documents.queries()] == [list(range(q, 4500, 3)) for q in range(3)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "# nothing\n"}, "no rows"),
        ({"a": CLEAN.replace("1:2", "1:2,5")}, "line 3: the value of feature 1 .*'2,5'; write decimals"),
        ({"a": CLEAN.replace("3:4", "3:high")}, "line 4: the value of feature 3 is not a number"),
        ({"a": CLEAN.replace("3:4", "3:4 3:1")}, "line 4: feature 3 appears more than once"),
        ({"a": CLEAN.replace("3:4", "bm25:4")}, "line 4: a feature's number .*'bm25'"),
        ({"a": CLEAN.replace("3:4", "-3:4")}, "line 4: a feature's number"),
        ({"a": CLEAN.replace("3:4", "3: 4")}, "line 4: '4' is not a feature"),
        ({"a": CLEAN.replace("3:4", f"{2**64}:4")}, "line 4: .*above the limit"),
        ({"a": CLEAN.replace("qid:7 3:4", "3:4 qid:7")}, "line 4: qid: must come"),
        ({"a": CLEAN.replace("qid:7", "qid:")}, "line 3: qid: names no query"),
        ({"a": "label qid features\n" + CLEAN}, "line 1: a row starts with its label"),
        ({"a": "nan" + CLEAN[1:]}, "line 1: a row starts with its label"),
        ({"a": CLEAN.replace(" ", ",")}, "separate fields by spaces"),
        ({"a": CLEAN + "# " + 9 * "\0" + CLEAN}, "line 5.*damaged"),
        ({"a": gzip.compress(CLEAN.encode())}, "compressed and not named"),
        ({"a.bz2": CLEAN}, "damaged"),
        ({"a": WITHOUT_IDS, "a.query": "2\n2\n", "a.group": "1\n3\n"}, "different sizes"),
        ({"a": CLEAN.encode("utf-16")}, "UTF-8"),
        ({"a": CLEAN.replace(" qid:7", "")}, "only 2 of its 4 rows"),
        ({"a": "-" + CLEAN}, "at least 0"),
        ({"a": WITHOUT_IDS}, "no a.query or a.group"),
        ({"a": WITHOUT_IDS, "a.query": "2\n1\n"}, "add up to 3"),
        ({"a": WITHOUT_IDS, "a.query": "size\n4\n"}, "line 1"),
        ({"a.gz": gzip.compress(CLEAN.encode())[:-9]}, "damaged"),
        ({"a": CLEAN}, "too few queries"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        RankTask(read_documents(write(tmp_path, files)))


def test_ndcg_has_exponential_gains():
    value = mean_ndcg(np.array([3.0, 2, 1]), np.array([1.0, 0, 2]), [np.arange(3)], 2)
    assert value == pytest.approx(1 / (3 + 1 / np.log2(3)))


def test_splits_share_no_query(tmp_path):
    documents = read_documents(write(tmp_path, {"a": graded_rows(30)}))
    firsts = [rows[0] for _, queries in RankTask(documents).splits.values() for rows in queries]
    assert sorted(firsts) == [rows[0] for rows in documents.queries()]


@pytest.mark.parametrize(
    ("loss", "curvature"), [("ndcg", "fisher"), ("ranking", "hessian"), ("softmax", "none")]
)
def test_train_save_and_score(tmp_path, loss, curvature):
    data = write(tmp_path, {"train": graded_rows(40)})
    options = ("--loss", loss, "--curvature", curvature, "--steps", 30, "--learning-rate", 0.01)
    run("--data", data, "--test", data, *options, "--out", tmp_path)
    tested = json.loads((tmp_path / "results.json").read_text())["runs"][0]["test"]["NDCG@5"]
    assert tested > 0.95
    scoring = ("--model", tmp_path / "model.pt", "--out", tmp_path, "--data")
    assert f"NDCG@5: {tested:.4f}" in run(*scoring, data)
    for name, text in {"fewer": "0 2:900\n0 2:100\n", "more": "0 2:900 50:1\n0 2:100\n"}.items():
        run(*scoring, write(tmp_path, {name: text}))
    fewer, more = (np.loadtxt(tmp_path / f"{name}.scores") for name in ("fewer", "more"))
    assert fewer[0] > fewer[1]
    assert fewer.tolist() == more.tolist()


def test_the_reader_agrees_with_what_scikit_learn_wrote(tmp_path):
    random = np.random.default_rng(0)
    features = random.normal(size=(50, 9)) * 10.0 ** random.integers(-300, 300, (50, 9))
    features[random.random((50, 9)) < 0.5] = 0
    labels, ids = random.integers(5, size=50), random.integers(7, size=50)
    dump_svmlight_file(features, labels, str(tmp_path / "a"), query_id=ids, comment="made up")
    documents = read_documents(tmp_path / "a")
    np.testing.assert_allclose(documents.features.toarray(), features, rtol=1e-15)
    assert (documents.labels.tolist(), documents.query_ids.tolist()) == (labels.tolist(), ids.tolist())


def sometimes(special):
    return lambda x, random: special if x < 0.1 else 1_700_000_000 + int(43_200 * x)


VALUES = {
    "seconds": lambda x, random: 1_700_000_000 + int(43_200 * x),
    "nanoseconds": lambda x, random: 1_700_000_000 * 10**9 + int(1e9 * x),
    "missing": sometimes("nan"),
    "sentinel": sometimes("-1.79769313486e+308"),
    "infinite": sometimes("-inf"),
    "huge": lambda x, random: 1.79e308 * (2 * x - 1),
    "tiny": lambda x, random: 1e-310 * x,
    "orders of magnitude": lambda x, random: 10 ** (-200 * (1 - x)),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_feature_is_learned_at_any_offset_and_scale(tmp_path, kind):
    task = RankTask(read_documents(write(tmp_path, {"a": graded_rows(100, VALUES[kind])})))
    assert train(task, Training(30, 0.01, evaluations=1))[0].test["NDCG@5"] > 0.98


def as_documents(features):
    return Documents("a", sparse.csr_array(features), np.zeros(len(features)), None)


def test_scaled_features_are_the_normal_scores_of_their_ranks():
    random = np.random.default_rng(0)
    features = random.lognormal(0, 3, (2000, 3)) * (random.random((2000, 3)) < [1, 0.5, 0.02])
    features = np.column_stack([features, random.integers(-2, 3, 2000), np.full(2000, 7)])
    scaling = QuantileScaling.fit(as_documents(features), np.arange(2000))
    offsets = scaling.offsets(as_documents(features))
    expected = stats.norm.ppf((stats.rankdata(features, axis=0) - 0.5) / 2000)
    np.testing.assert_allclose((offsets.toarray() + scaling.baseline) / scaling.weights, expected, atol=0.06)
    assert offsets.nnz <= np.count_nonzero(features)


def test_values_beyond_those_of_training_keep_their_order():
    times = 1.7e9 + np.arange(100.0)[:, None]
    scaling = QuantileScaling.fit(as_documents(times), np.arange(100))
    values = np.array([-sys.float_info.max, 1.7e9 - 5, 1.7e9, 1.7e9 + 150, 1.7e9 + 151, sys.float_info.max])
    scaled = scaling.offsets(as_documents(values[:, None])).toarray()[:, 0] + scaling.baseline
    assert (np.diff(scaled) > 0).all()
    assert abs(scaled).max() < 5


def hashed_rows(queries, seed=0):
    """Features 1 to 4 flag the label. The others are 48-bit hashes of words, in no order."""
    words, random = np.random.default_rng(0).integers(2**48, size=3000), np.random.default_rng(seed)
    return "".join(
        f"{label} qid:{query} {1 + label}:1 {' '.join(f'{x}:1' for x in set(random.choice(words, 5)))}\n"
        for query in range(queries)
        for label in random.integers(4, size=random.integers(2, 30))
    )


def test_hashed_features_stay_sparse(tmp_path):
    task = RankTask(read_documents(write(tmp_path, {"a": hashed_rows(100)})))
    offsets, _, mask = task.sample(torch.Generator())
    assert len(offsets.coalesce().values()) <= 6 * mask.sum()
    assert train(task, Training(30, 0.01, evaluations=1))[0].test["NDCG@5"] > 0.95


def test_sparse_and_dense_inputs_give_the_same_scores_and_gradients(tmp_path):
    task = RankTask(read_documents(write(tmp_path, {"a": hashed_rows(20)})), batch=3)
    scorer, (offsets, *_) = task.build_model().eval(), task.sample(torch.Generator())
    assert offsets.is_sparse
    found, expected = (
        (scores := scorer(x), torch.autograd.grad(scores.square().sum(), list(scorer.parameters())))
        for x in (offsets, offsets.to_dense())
    )
    torch.testing.assert_close(found, expected)
    empty = scorer_input(sparse.csr_array((2, offsets.shape[-1]), dtype=np.float32), np.ones(2, bool))
    torch.testing.assert_close(scorer(empty), scorer(empty.to_dense()))


def numbered(numbers, rows=2):
    features = np.zeros((rows, max(numbers, default=0) + 1))
    features[:, list(numbers)] = 1
    return as_documents(features)


HOLES = np.flatnonzero(np.random.default_rng(0).random(1000) < 0.6) + 5


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (range(1, 137), range(136), "one lower.*from 0 and not from 1"),
        (range(136), range(1, 137), "one higher.*from 1 and not from 0"),
        ([1], [0], "one lower"),
        ([2, 3, 9], [1, 2, 8], "one lower"),
        (range(1, 100), [0, 7, 20], "one lower"),
        (HOLES, [*HOLES[::3] - 1, 2000], "one lower"),
        ([1, 2, 3], [50, 60], "none of the model's features"),
        ([1, 2, 3], [], "none of the model's features"),
        (range(1, 11), range(1, 12), None),
        (range(1, 11), range(11), None),
        (range(11), range(1, 11), None),
        (range(1, 100), [5, 100], None),
        (HOLES, range(5, 1005), None),
    ],
)
def test_another_numbering_is_refused_and_other_features_are_not(trained, given, message):
    scaling = QuantileScaling.fit(numbered(trained), np.arange(2))
    if message is None:
        assert check_numbering(numbered(given), scaling) is None
    else:
        with pytest.raises(ValueError, match=message):
            check_numbering(numbered(given), scaling)


@pytest.mark.parametrize("role", ["--test", "--validation", "--model"])
def test_every_further_file_has_its_numbering_checked(tmp_path, role):
    text = graded_rows(20)
    shifted = text.replace(" 2:", " 1:").replace(" 3:", " 2:").replace(" 9:", " 8:")
    data, other = write(tmp_path, {"train": text}), write(tmp_path, {"other": shifted})
    options = ("--data", data, role, other)
    if role == "--model":
        run("--data", data, "--steps", 1, "--out", tmp_path)
        options = ("--data", other, role, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="other numbers its features one lower"):
        run(*options, "--out", tmp_path)


def test_a_validation_file_and_several_cutoffs(tmp_path):
    data, held = (
        write(tmp_path, {"train": graded_rows(20)}),
        write(tmp_path, {"held": graded_rows(9, seed=1)}),
    )
    run("--data", data, "--validation", held, "--k", 3, "--k", 1, "--steps", 2, "--out", tmp_path)
    best = max(
        (point for run in load_runs(tmp_path / "results.json") for point in run.history),
        key=lambda point: point["NDCG@3"],
    )
    said = run("--data", held, "--model", tmp_path / "model.pt", "--k", 3, "--k", 1, "--out", tmp_path)
    assert f"NDCG@3: {best['NDCG@3']:.4f}" in said
    assert "NDCG@1" in said
    assert "NDCG@1" in best
    documents = read_documents(data)
    task = RankTask(documents, documents, read_documents(held))
    assert len(task.splits["train"][1]) == len(documents.queries())


def test_the_first_cutoff_reaches_the_loss(tmp_path):
    task = RankTask(read_documents(write(tmp_path, {"a": graded_rows(20)})), cutoffs=[2, 9])
    scores, labels = torch.randn(3, 9), torch.rand(3, 9)
    assert task.build_loss()(scores, labels) == NDCGLoss(method="neural_sort", k=2, temperature=1.0)(
        scores, labels
    )


def test_no_model_is_lost_and_the_better_one_keeps_the_name(tmp_path):
    data, out = write(tmp_path, {"train": hashed_rows(40)}), tmp_path / "out"

    def models_after(steps, data=data):
        said = run(
            "--data", data, "--steps", steps, "--learning-rate", 0.01, "--curvature=none", "--out", out
        )
        return said, (out / "model.pt").read_bytes(), {path.read_bytes() for path in out.glob("model-*.pt")}

    _, poor, _ = models_after(1)
    said, good, others = models_after(20)
    assert good != poor
    assert others == {poor}
    assert "The earlier one is now" in said
    said, *models = models_after(1)
    assert models == [good, {poor}]
    assert "stays" in said
    assert list(models_after(20)[1:]) == [good, {poor}]
    _, newest, others = models_after(1, write(tmp_path, {"new": graded_rows(40, seed=1)}))
    assert newest not in others == {poor, good}


def test_a_model_that_cannot_be_written_costs_no_training(tmp_path):
    data = write(tmp_path, {"train": graded_rows(20)})
    options = ("--data", data, "--steps", 2, "--curvature=none", "--out", tmp_path)
    (tmp_path / "model.pt").mkdir()
    with pytest.raises(OSError, match=r"model\.pt"):
        run(*options)
    first = load_runs(tmp_path / "results.json")
    (tmp_path / "model.pt").rmdir()
    run(*options)
    assert load_runs(tmp_path / "results.json") == first  # with the same times, so it did not train again
    assert (tmp_path / "model.pt").is_file()
