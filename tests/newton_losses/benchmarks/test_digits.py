import gzip
import hashlib
import http.server
import math
import struct
import threading
from functools import partial

import numpy as np
import pytest
import torch

from newton_algorithms import RankingLoss
from newton_losses.benchmarks.digits import mnist
from newton_losses.benchmarks.digits.data import load_digits
from newton_losses.benchmarks.digits.losses import CONTROLS
from newton_losses.benchmarks.digits.sort_task import SortTask, at_right_rank
from newton_losses.benchmarks.naive import NaiveRankingLoss

_random = np.random.default_rng(0)
ARRAYS = {
    name: _random.integers(10, size=(24, 28, 28) if "images" in name else (24,), dtype=np.uint8)
    for name in mnist.CHECKSUMS
}
FILES = {
    name: struct.pack(f">4B{x.ndim}I", 0, 0, 8, x.ndim, *x.shape) + x.tobytes() for name, x in ARRAYS.items()
}


def write(folder, pattern="{name}", encode=bytes):
    for name, content in FILES.items():
        path = folder / pattern.format(name=name, dotted=name.replace("-idx", ".idx"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(content))
    return folder


def assert_holds_the_arrays(folder):
    for found, expected in zip(
        [x for part in mnist.read_mnist(folder) for x in part], ARRAYS.values(), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "pattern", ["{name}", "{name}.gz", "{dotted}", "{name}/{dotted}", "MNIST/raw/{name}"]
)
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_mnist_is_read_however_it_was_saved(pattern, encode, tmp_path):
    assert_holds_the_arrays(write(tmp_path, pattern, encode))


@pytest.mark.parametrize(
    ("pattern", "encode", "message"),
    [
        ("{name}", lambda content: content[:-1], "its header says"),
        ("{name}", lambda content: gzip.compress(content)[:-9], "damaged gzip"),
        ("{name}", lambda content: b"<html>", "not an IDX file"),
        ("{name}.zip", bytes, "neither train-images"),
    ],
)
def test_bad_files_are_named(pattern, encode, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        mnist.read_mnist(write(tmp_path, pattern, encode))


def test_download_verifies_and_repairs(tmp_path, monkeypatch):
    served = write(tmp_path / "served", "{name}.gz", gzip.compress)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("NEWTON_LOSSES_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
        with pytest.raises(ValueError, match="checksum"):
            mnist.download_mnist()
        assert not (tmp_path / "home").exists()
        monkeypatch.setattr(
            mnist, "CHECKSUMS", {name: hashlib.md5(x).hexdigest() for name, x in FILES.items()}
        )
        damaged = mnist.download_mnist() / "t10k-labels-idx1-ubyte"
        damaged.write_bytes(b"")
        assert_holds_the_arrays(mnist.download_mnist())
        server.shutdown()
    assert_holds_the_arrays(mnist.download_mnist())
    damaged.unlink()
    with pytest.raises(OSError, match="could not download"):
        mnist.download_mnist()


def test_the_bundled_splits_are_disjoint():
    images = torch.cat([images for images, _ in load_digits().splits.values()])
    assert len(images) == len(images.unique(dim=0)) == 1797


def test_items_are_judged_by_rank_and_ties_either_way():
    numbers = torch.tensor([[20, 30, 10], [5, 5, 7], [20, 30, 10]])
    scores = torch.tensor([[2.0, 3.0, 1.0], [1.0, 0.0, 2.0], [3.0, 2.0, 1.0]])
    assert at_right_rank(scores, numbers).tolist() == [[True] * 3, [True] * 3, [True, False, False]]


@pytest.mark.parametrize("model", ["small", "cnn"])
def test_each_number_is_scored_alone(model, tmp_path):
    for data in (None, str(write(tmp_path))):
        task = SortTask(data=data, model=model, n=3, batch=2)
        network, (images, numbers) = task.build_model(), task.sample(torch.Generator())
        assert network(images).shape == numbers.shape == (2, 3)
        torch.testing.assert_close(network(images)[1, 2], network(images[1, 2]))
    if model == "cnn":
        assert sum(p.numel() for p in network.parameters()) == 832 + 51_264 + 802_880 + 65


@pytest.mark.parametrize("method", ["odd_even", "bitonic", "neural_sort", "soft_sort"])
def test_the_naive_loss_is_the_stable_one_where_nothing_rounds(method):
    scores, labels = torch.randn(2, 6, 4) / 10
    torch.testing.assert_close(NaiveRankingLoss(method)(scores, labels), RankingLoss(method)(scores, labels))


def test_the_controls_equal_their_formulas():
    scores, labels = torch.tensor([[0.2, 0.6, -0.2]]), torch.tensor([[5, 9, 7]])
    pairs = [(2.0, 2), (4.0, 1), (-2.0, 1)]  # the higher item's lead in temperatures, and in ranks
    expected = {
        "ranknet": sum(math.log1p(math.exp(-lead)) for lead, _ in pairs) / 9,
        "pairwise_cauchy": sum(-math.log(0.5 + math.atan(lead) / math.pi) / gap for lead, gap in pairs) / 9,
        "listmle": (math.log(1 + math.exp(-2) + math.exp(-4)) + math.log(1 + math.exp(2))) / 3,
    }
    assert {name: f(scores, labels, temperature=0.2).item() for name, f in CONTROLS.items()} == pytest.approx(
        expected
    )
