"""Every form gives the same split, from any path that leads to it."""

import shutil
import subprocess
import sys
from pathlib import Path

import data_forms as forms
import numpy as np
import pytest
from data_forms import assert_loads, cache  # noqa: F401
from PIL import Image

from mate_plugin.reference.data import DataError, load_split

REPO = Path(__file__).resolve().parents[1]
REAL_CIFAR_FS = REPO.parent / "shared" / "data" / "cifar-fs"


@pytest.mark.parametrize(
    "folders", [("meta-train", "meta-val", "meta-test"), ("Training", "Validation", "TEST")]
)
def test_split_folders_go_by_several_names(tmp_path, folders):
    assert_loads(forms.write_split_folders(tmp_path, folders))


def test_junk_is_skipped_and_upper_case_extensions_are_not(tmp_path):
    forms.write_split_folders(tmp_path)
    for folder in (tmp_path, tmp_path / "train", tmp_path / "train/ant"):
        (folder / "__MACOSX").mkdir()
        for name in (".DS_Store", "Thumbs.db", "._ant0.png", "notes.txt"):
            (folder / name).write_text("junk")
    (tmp_path / "train/ant/ant1.png").rename(tmp_path / "train/ant/ant1.PNG")
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    ("write", "parts"),
    [
        (forms.write_split_folders, ["test"]),
        (forms.write_class_lists, ["data", "splits/bertinetto", "splits/bertinetto/val.txt"]),
        (forms.write_csv, ["images", "val.csv"]),
        (lambda root: forms.write_csv(root, "split"), ["split", "split/train.csv"]),
        (forms.write_ren_pickles, ["mini-imagenet-cache-test.pkl"]),
    ],
)
def test_a_data_set_is_found_from_above_and_from_its_parts(tmp_path, write, parts):
    root = tmp_path / "downloads" / "set"
    root.mkdir(parents=True)
    write(root)
    for path in (tmp_path, str(root), *(root / part for part in parts)):
        assert_loads(path)


@pytest.mark.parametrize("kind", ["tar", "xztar", "zip"])
@pytest.mark.parametrize("write", [forms.write_split_folders, forms.write_csv])
def test_archives_are_read_without_extracting(tmp_path, write, kind):
    archive = forms.pack(write(tmp_path / "set"), kind)
    assert_loads(archive)
    assert list(tmp_path.iterdir()) == [archive]


def test_cifar_100_is_pooled_and_divided_by_class(tmp_path):
    archive = forms.pack(forms.write_cifar_100(tmp_path))
    forms.assert_loads_cifar_fs(archive)
    forms.assert_loads_cifar_fs(tmp_path)
    folder = forms.write_cifar_100(tmp_path)
    forms.assert_loads_cifar_fs(folder)
    forms.assert_loads_cifar_fs(tmp_path)


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_a_truncated_archive_is_named(tmp_path, kind):
    archive = forms.pack(forms.write_split_folders(tmp_path / "set"), kind)
    whole = archive.read_bytes()
    for length in (0, 2048, len(whole) // 2):
        archive.write_bytes(whole[:length])
        with pytest.raises(DataError, match=rf"{archive.name} is cut short.*again"):
            load_split(archive, "train")


@pytest.mark.parametrize("name", ["cifar-100-python.tar.gz", "CIFAR_FS_train.pickle"])
def test_a_saved_web_page_is_called_one(tmp_path, name):
    (tmp_path / name).write_text("\n<!DOCTYPE html><title>Quota exceeded</title>")
    with pytest.raises(DataError, match=f"{name} is a web page"):
        load_split(tmp_path, "train")


def test_sheets_are_cut_row_by_row(tmp_path):
    rows, columns = np.mgrid[:800, :768] // 32
    sheet = np.stack([rows, columns, rows], axis=-1).astype(np.uint8)
    for split, image in {"train": sheet, "val": sheet[:32]}.items():
        (tmp_path / split).mkdir()
        Image.fromarray(image).save(tmp_path / split / f"a_{split}.webp", lossless=True)
    loaded = load_split(tmp_path / "train", "train")
    assert (loaded.classes, loaded.images.shape) == (("a_train",), (600, 32, 32, 3))
    assert loaded.images[:, 31, 0, :2].tolist() == [[*divmod(tile, 24)] for tile in range(600)]
    with pytest.raises(DataError, match=r"a_val\.webp is not a sheet"):
        load_split(tmp_path, "val")


@pytest.mark.skipif(not REAL_CIFAR_FS.is_dir(), reason="needs a copy of CIFAR-FS")
def test_real_cifar_fs():
    loaded = load_split(REAL_CIFAR_FS, "val")
    assert list(loaded.classes) == forms.CIFAR_FS_CLASSES["val"]
    assert np.bincount(loaded.labels).tolist() == [600] * 16
    assert loaded.images.mean() == pytest.approx(119.3727, abs=1e-4)


@pytest.mark.parametrize(
    ("count", "shares"), [(3, [1, 1, 1]), (15, [5, 5, 5]), (20, [10, 5, 5]), (100, [64, 16, 20])]
)
def test_own_classes_are_divided(tmp_path, count, shares):
    names = ["train", *(f"kind{index}" for index in range(count - 1))]
    for name in names:
        forms.write_class(tmp_path / "mine" / name, name)
    splits = [load_split(tmp_path, split) for split in forms.CLASSES]
    assert [len(split.classes) for split in splits] == shares
    assert sorted(name for split in splits for name in split.classes) == sorted(names)
    np.testing.assert_array_equal(splits[2].images[:3], forms.pixels(splits[2].classes[0]))


def test_a_plain_classification_set_is_refused_but_one_half_can_be_divided(tmp_path):
    for split in ("train", "test"):
        for name in ("ant", "bee", "cat"):
            forms.write_class(tmp_path / split / name, name)
    with pytest.raises(DataError, match="'ant' is in both train and test"):
        load_split(tmp_path, "train")
    division = [load_split(tmp_path / "train", split).classes for split in forms.CLASSES]
    assert division == [("cat",), ("bee",), ("ant",)]


def test_two_classes_are_too_few(tmp_path):
    for name in ("ant", "bee"):
        forms.write_class(tmp_path / name, name)
    with pytest.raises(DataError, match="holds 2 classes, too few"):
        load_split(tmp_path, "train")


def test_an_empty_class_is_named(tmp_path):
    (forms.write_split_folders(tmp_path) / "train/yak").mkdir()
    with pytest.raises(DataError, match="'yak' has no images"):
        load_split(tmp_path, "train")


def test_a_missing_split_stops_only_itself(tmp_path):
    shutil.rmtree(forms.write_split_folders(tmp_path) / "val")
    assert load_split(tmp_path, "test").classes == ("fox", "gnu")
    with pytest.raises(DataError, match="no classes for 'val'"):
        load_split(tmp_path, "val")


def test_two_folders_for_one_split_are_refused(tmp_path):
    forms.write_class(forms.write_split_folders(tmp_path) / "validation/yak", "yak")
    with pytest.raises(DataError, match="validation are both the val split"):
        load_split(tmp_path, "val")


def test_several_data_sets_are_listed_to_choose_from(tmp_path):
    forms.write_class_lists(forms.write_class_lists(tmp_path, "one"), "two")
    with pytest.raises(DataError, match=r"holds 2 data sets.*\n.*one\n.*two"):
        load_split(tmp_path, "train")
    assert_loads(tmp_path / "splits/two")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        (".", "No data set was recognised"),
        ("miniimagenet", r"(?s)image-net\.org.*\.csv.*\.pickle"),
    ],
)
def test_a_path_without_data_says_what_to_pass(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=message):
        load_split(path, "train")


def test_arguments_are_checked(tmp_path):
    with pytest.raises(ValueError, match="not 'dev'"):
        load_split(tmp_path, "dev")
    with pytest.raises(ValueError, match="image_size must be positive"):
        load_split(tmp_path, "val", image_size=0)


def test_importing_needs_neither_pillow_nor_tqdm():
    code = "import sys; sys.modules.update(PIL=None, tqdm=None); import mate_plugin.reference.data"
    subprocess.run([sys.executable, "-c", code], cwd=REPO, check=True)
