import gzip
import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from newton_losses.benchmarks.cli.rank import rank
from newton_losses.benchmarks.ranking.data import read_documents
from newton_losses.benchmarks.ranking.rank_task import RankTask, mean_ndcg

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


def graded_rows(queries):
    """Relevance follows feature 2, whose scale is large. Feature 3 is constant, and 9 is noise."""
    random = np.random.default_rng(0)
    return "".join(
        f"{int(4 * x)} qid:{query} 2:{1000 * x} 3:1 9:{random.normal()}\n"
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
        ({"a": CLEAN.replace("1:2", "1:2,5")}, "line 3"),
        ({"a": CLEAN.replace("3:4", "3:nan")}, "line 4.*missing"),
        ({"a": CLEAN.encode("utf-16")}, "UTF-8"),
        ({"a": CLEAN.replace(" qid:7", "")}, "only 2 of its 4 rows"),
        ({"a": "-" + CLEAN}, "at least 0"),
        ({"a": WITHOUT_IDS}, "no a.query"),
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
    for name, text in {"fewer": "0 2:900\n0 2:100\n", "more": "0 0:1 2:900 50:1\n0 2:100\n"}.items():
        run(*scoring, write(tmp_path, {name: text}))
    fewer, more = (np.loadtxt(tmp_path / f"{name}.scores") for name in ("fewer", "more"))
    assert fewer[0] > fewer[1]
    assert fewer.tolist() == more.tolist()
