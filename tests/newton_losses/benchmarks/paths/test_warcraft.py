import numpy as np
import pytest
import torch

from newton_algorithms import shortest_path
from newton_losses.benchmarks.paths.data import as_images
from newton_losses.benchmarks.paths.path_task import PathTask, is_optimal
from newton_losses.benchmarks.paths.warcraft import read_warcraft


def write_archive(root, size):
    """Files in the published layout. Returns their folder, and the training arrays with the true costs."""
    folder = root / "warcraft_shortest_path_oneskin" / f"{size}x{size}"
    folder.mkdir(parents=True)
    rng = np.random.default_rng(size)
    for prefix, count in (("val", 2), ("test", 3), ("train", 5)):
        costs = rng.choice([0.8, 1.2, 5.3, 7.7, 9.2], (count, size, size))
        arrays = {
            "maps": rng.integers(0, 256, (count, 8 * size, 8 * size, 3), dtype=np.uint8),
            "vertex_weights": costs.astype(np.float16),
            "shortest_paths": shortest_path(torch.from_numpy(costs)).numpy().astype(np.uint8),
        }
        for kind, array in arrays.items():
            parts = (
                {"_part0": array[:3], "_part1": array[3:]} if prefix == "train" and size > 12 else {"": array}
            )
            for suffix, part in parts.items():
                np.save(folder / f"{prefix}_{kind}{suffix}.npy", part)
    return folder, arrays | {"costs": costs}


@pytest.mark.parametrize("size", [12, 18, 24, 30])
def test_reads_every_size_from_any_level(tmp_path, size):
    folder, arrays = write_archive(tmp_path, size)
    chosen = [4, 0, 3, 2, 4]
    for root in (tmp_path, folder.parent, folder):
        splits = read_warcraft(root, size).splits
        assert [len(split.paths) for split in splits.values()] == [5, 2, 3]
        assert np.array_equal(as_images(splits["train"].tiles(torch.tensor(chosen))), arrays["maps"][chosen])
        assert np.array_equal(splits["train"].costs, arrays["costs"])
        assert np.array_equal(splits["train"].paths, arrays["shortest_paths"])


def test_images_stay_on_disk(tmp_path):
    folder, _ = write_archive(tmp_path, 12)
    train = read_warcraft(tmp_path, 12).splits["train"]
    on_disk = np.load(folder / "train_maps.npy", mmap_mode="r+")
    on_disk[1] = 7
    on_disk.flush()
    assert (train.tiles(torch.tensor([1])) == 7).all()


def test_weights_with_more_decimals_are_kept(tmp_path):
    folder, arrays = write_archive(tmp_path, 12)
    np.save(folder / "train_vertex_weights.npy", arrays["costs"] + 0.03)
    assert np.array_equal(read_warcraft(tmp_path, 12).splits["train"].costs, arrays["costs"] + 0.03)


def test_equally_cheap_paths_both_count():
    costs = torch.tensor([[0.8, 0.1, 9.2], [0.2, 9.2, 0.2], [9.2, 0.1, 0.8]], dtype=torch.float64).expand(
        3, 3, 3
    )
    paths = torch.tensor(
        [[1, 1, 0, 0, 0, 1, 0, 0, 1], [1, 0, 0, 1, 0, 0, 0, 1, 1], [1, 0, 0, 0, 1, 0, 0, 0, 1]]
    )
    assert is_optimal(paths.view(3, 3, 3), costs).tolist() == [True, True, False]


@pytest.mark.parametrize("model", ["small", "resnet"])
def test_the_task_feeds_both_models(tmp_path, model):
    write_archive(tmp_path, 18)
    task = PathTask(data=tmp_path, size=18, model=model, batch=2)
    network, (tiles, labels) = task.build_model(), task.sample(torch.Generator())
    task.build_loss()(network(tiles), labels).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert "synthetic" not in task.title
    assert task.evaluate(lambda _: task.maps.splits["test"].costs, "test") == {
        "optimal cost %": 100,
        "exact path %": 100,
    }
    if model == "resnet":  # torchvision's conv1, bn1 and layer1
        assert sum(parameter.numel() for parameter in network.parameters()) == 9408 + 128 + 147_968


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("train_maps_part1", None, "train_maps_part1.npy"),
        ("val_shortest_paths", None, "val_shortest_paths.npy"),
        ("test_maps", "truncate", "test_maps.npy is not a whole"),
        ("test_maps", lambda x: x[:, :96, :96], r"asks for \(N, 144, 144, 3\)"),
        ("test_maps", lambda x: x / 255, "uint8"),
        ("test_maps", lambda x: x[:2], "equally many"),
        ("val_vertex_weights", lambda x: -x, "not negative"),
        ("val_shortest_paths", lambda x: x * 255, "0/1"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, change, message):
    file = write_archive(tmp_path, 18)[0] / f"{name}.npy"
    if change is None:
        file.unlink()
    elif change == "truncate":
        file.write_bytes(file.read_bytes()[:1000])
    else:
        np.save(file, change(np.load(file)))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_warcraft(tmp_path, 18)


def test_a_wrong_folder_or_size_is_named(tmp_path):
    write_archive(tmp_path, 12)
    with pytest.raises(FileNotFoundError, match="holds no 18x18"):
        read_warcraft(tmp_path, 18)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        read_warcraft(tmp_path / "warcraft_maps.tar.gz", 12)
