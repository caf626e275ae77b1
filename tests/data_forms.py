"""One tiny data set, and writers that put it on disk in each form."""

import io
import pickle
import shutil
import struct
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image

from mate_plugin.reference.data import load_split
from mate_plugin.reference.data.cifar import CIFAR_FS_CLASSES

CLASSES = {"train": ("ant", "bee", "cat"), "val": ("dog", "eel"), "test": ("fox", "gnu")}
PER_CLASS = 3
CIFAR_NAMES = sorted(name for names in CIFAR_FS_CLASSES.values() for name in names)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MATE_PLUGIN_CACHE", str(folder))
    return folder


def pixels(name, size=8, count=PER_CLASS):
    rng = np.random.default_rng(list(name.encode()))
    return rng.integers(0, 256, (count, size, size, 3), dtype=np.uint8)


def split_pixels(split):
    return np.concatenate([pixels(name) for name in CLASSES[split]])


def assert_loads(path, classes=CLASSES):
    for split, names in classes.items():
        loaded = load_split(path, split)
        assert loaded.classes == names
        assert loaded.labels.tolist() == [row // PER_CLASS for row in range(len(names) * PER_CLASS)]
        np.testing.assert_array_equal(loaded.images, split_pixels(split), strict=True)
        assert loaded.labels.dtype == np.int64
        assert loaded.images.flags.writeable and loaded.images.flags.c_contiguous


def write_class(folder, name, size=8):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(pixels(name, size)):
        Image.fromarray(image).save(folder / f"{name}{index}.png")


def write_split_folders(root, folders=("train", "val", "test"), size=8):
    for folder, names in zip(folders, CLASSES.values(), strict=True):
        for name in names:
            write_class(root / folder / name, name, size)
    return root


def write_class_lists(root, scheme="bertinetto"):
    (root / "splits" / scheme).mkdir(parents=True)
    for split, names in CLASSES.items():
        (root / "splits" / scheme / f"{split}.txt").write_text("\n".join(reversed(names)))
        for name in names:
            write_class(root / "data" / name, name)
    return root


def write_csv(root, place="."):
    (root / place).mkdir(parents=True, exist_ok=True)
    for split, names in CLASSES.items():
        rows = [f"{name}{index}.png,{name}\n" for name in names for index in range(PER_CLASS)]
        (root / place / f"{split}.csv").write_text("filename,label\n" + "".join(rows))
        for name in names:
            write_class(root / "images", name)
    return root


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's `str`."""

    def save_string(self, value):
        raw = value.encode("latin1") if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)

    dispatch: ClassVar = {**pickle._Pickler.dispatch, str: save_string, bytes: save_string}


def python2_dumps(content):
    buffer = io.BytesIO()
    Python2Pickler(buffer, 2).dump(content)
    return buffer.getvalue().replace(b"cnumpy._core.", b"cnumpy.core.")


def labelled(split, first_id):
    labels = [first_id + row // PER_CLASS for row in range(len(CLASSES[split]) * PER_CLASS)]
    return {"data": split_pixels(split), "labels": labels}


def write_labelled_pickles(root, prefix="CIFAR_FS_", first_ids=(8, 20, 30), dumps=python2_dumps):
    """Returns the classes that each split should load with."""
    classes = {}
    for (split, names), first in zip(CLASSES.items(), first_ids, strict=True):
        (root / f"{prefix}{split}.pickle").write_bytes(dumps(labelled(split, first)))
        classes[split] = tuple(str(first + index) for index in range(len(names)))
    return classes


def write_ren_pickles(root, key=str):
    for split, names in CLASSES.items():
        rows = np.arange(len(names) * PER_CLASS)[::-1].reshape(-1, PER_CLASS).tolist()
        content = {
            key("image_data"): split_pixels(split)[::-1],
            key("class_dict"): dict(zip(map(key, names), rows, strict=True)),
        }
        name = split.replace("val", "validation")
        (root / f"mini-imagenet-cache-{name}.pkl").write_bytes(pickle.dumps(content))
    return root


def write_cifar_100(root):
    folder = root / "cifar-100-python"
    folder.mkdir()
    images = np.stack([pixels(name, 32) for name in CIFAR_NAMES])
    for part, chosen in {"train": images[:, :2], "test": images[:, 2:]}.items():
        content = {
            "data": chosen.transpose(0, 1, 4, 2, 3).reshape(-1, 3072),
            "fine_labels": np.repeat(range(100), chosen.shape[1]).tolist(),
        }
        (folder / part).write_bytes(python2_dumps(content))
    (folder / "meta").write_bytes(python2_dumps({"fine_label_names": CIFAR_NAMES}))
    return folder


def pack(folder, kind="gztar"):
    """Replaces the folder by an archive of it."""
    before = set(folder.parent.iterdir())
    shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    (archive,) = set(folder.parent.iterdir()) - before
    return archive


def assert_loads_cifar_fs(path):
    for split, count, first in [
        ("train", 64, "apple"),
        ("val", 16, "beaver"),
        ("test", 20, "baby"),
    ]:
        loaded = load_split(path, split)
        assert (len(loaded.classes), loaded.classes[0]) == (count, first)
        for label, name in enumerate(loaded.classes):
            np.testing.assert_array_equal(loaded.images[loaded.labels == label], pixels(name, 32))
