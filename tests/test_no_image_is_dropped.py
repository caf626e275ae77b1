"""Every image under a data set's classes is read, or named in an error."""

import pickle
import shutil

import data_forms as forms
import pytest
from data_forms import assert_loads, cache  # noqa: F401

from mate_plugin.reference.data import DataError, load_split

NAMES = ["train", "ant", "bee", "cat", "dog", "eel"]


def own_classes(root, inside="."):
    for name in NAMES:
        forms.write_class(root / name / inside, name)
    return root


def count(root):
    return sum(len(load_split(root, split).images) for split in forms.CLASSES)


@pytest.mark.parametrize("name", ["ant", "train"])
def test_subfolders_of_a_class_are_read_and_watched(tmp_path, name):
    assert count(own_classes(tmp_path)) == 18
    forms.write_class(tmp_path / name / "day2", "more")
    assert count(tmp_path) == 21
    forms.write_class(tmp_path / name / "day2/night/late", "more still")
    assert count(tmp_path) == 24


def test_each_class_may_keep_its_images_one_folder_down(tmp_path):
    assert count(own_classes(tmp_path, "images")) == 18


@pytest.mark.parametrize("groups", [1, 5])
def test_classes_at_uneven_depths_are_named(tmp_path, groups):
    own_classes(tmp_path / "animals")
    for index in range(groups):
        forms.write_class(tmp_path / f"rock{index}", "rock")
    with pytest.raises(DataError, match="animals"):
        count(tmp_path)


@pytest.mark.parametrize("place", ["gone", "ant/gone", "ant/gone.png"])
def test_a_dangling_link_is_named_even_after_a_cached_load(tmp_path, place):
    count(own_classes(tmp_path))
    (tmp_path / place).symlink_to("nowhere")
    with pytest.raises(DataError, match=r"gone.* is a link"):
        count(tmp_path)


def test_a_link_that_loops_is_named(tmp_path):
    (own_classes(tmp_path) / "ant/again").symlink_to(tmp_path / "ant")
    with pytest.raises(DataError, match="again is a link to a folder that it is in"):
        count(tmp_path)


def test_an_image_outside_the_classes_is_named(tmp_path):
    forms.write_class(forms.write_split_folders(tmp_path) / "val", "loose")
    with pytest.raises(DataError, match=r"loose0\.png is in no class"):
        count(tmp_path)


def test_what_learn2learn_leaves_behind(tmp_path):
    (mini := tmp_path / "mini").mkdir()
    for split in ("train", "validation"):
        (mini / f"mini-imagenet-bookkeeping-{split}.pkl").write_bytes(pickle.dumps({}))
    assert_loads(forms.write_ren_pickles(mini))
    forms.write_class_lists(tmp_path / "cifarfs/cifar100")
    forms.write_split_folders(tmp_path / "cifarfs/processed")
    assert_loads(tmp_path / "cifarfs")
    shutil.rmtree(tmp_path / "cifarfs/processed/train/ant")
    with pytest.raises(DataError, match="holds 2 data sets"):
        load_split(tmp_path / "cifarfs", "train")
