"""Pickles of any age are read, and none runs code."""

import os
import pickle
from collections import defaultdict
from functools import partial

import data_forms as forms
import numpy as np
import pytest
from data_forms import assert_loads, cache  # noqa: F401

from mate_plugin.reference.data import DataError, load_split
from mate_plugin.reference.data.unpickle import read_pickle

EVERY_WRITER = [forms.python2_dumps, *(partial(pickle.dumps, protocol=n) for n in range(6))]


@pytest.mark.parametrize("dumps", EVERY_WRITER)
def test_every_protocol_is_read(tmp_path, dumps):
    assert_loads(tmp_path, forms.write_labelled_pickles(tmp_path, dumps=dumps))


@pytest.mark.parametrize("dumps", EVERY_WRITER)
def test_arrays_keep_their_values_in_any_layout(tmp_path, dumps):
    cube = np.arange(24).reshape(2, 3, 4)
    content = {
        "fortran": np.asfortranarray(cube),
        "transposed": cube.transpose(1, 2, 0),
        "big_endian": cube.astype(">i4"),
        "scalars": list(np.arange(3)),
        "empty": np.zeros(0),
    }
    (tmp_path / "file").write_bytes(dumps(defaultdict(list, content)))
    np.testing.assert_equal(read_pickle(tmp_path / "file"), content)


@pytest.mark.parametrize("key", [str, str.encode])
def test_class_dict_keys_are_text_or_bytes(tmp_path, key):
    assert_loads(forms.write_ren_pickles(tmp_path, key))


def test_ids_may_restart_in_each_split(tmp_path):
    assert_loads(tmp_path, forms.write_labelled_pickles(tmp_path, "", first_ids=(0, 0, 0)))


def test_names_are_used_where_the_file_has_them(tmp_path):
    content = forms.labelled("val", 5) | {"catname2label": {"émeu": 5, "dog": 6, "unused": 7}}
    (tmp_path / "val.pickle").write_bytes(forms.python2_dumps(content))
    loaded = load_split(tmp_path, "val")
    assert loaded.classes == ("dog", "émeu")
    np.testing.assert_array_equal(loaded.images[:3], content["data"][3:])


def test_train_phase_files_are_not_the_val_and_test_splits(tmp_path):
    classes = forms.write_labelled_pickles(tmp_path, "miniImageNet_category_split_")
    train = tmp_path / "miniImageNet_category_split_train.pickle"
    for phase in ("train", "test", "val"):
        file = train.with_stem(f"{train.stem}_phase_{phase}")
        file.write_bytes(train.read_bytes())
    train.unlink()
    assert_loads(tmp_path, classes)
    with pytest.raises(DataError, match="more images of the training classes"):
        load_split(file, "val")


def test_a_file_picks_one_of_two_data_sets(tmp_path):
    forms.write_ren_pickles(tmp_path)
    classes = forms.write_labelled_pickles(tmp_path)
    with pytest.raises(DataError, match="holds 2 data sets"):
        load_split(tmp_path, "train")
    assert_loads(tmp_path / "CIFAR_FS_train.pickle", classes)


def test_an_id_in_two_splits_that_share_a_numbering_is_named(tmp_path):
    forms.write_labelled_pickles(tmp_path, first_ids=(8, 10, 30))
    with pytest.raises(DataError, match=r"Class 10 is in both .*train\.pickle and .*val\.pickle"):
        load_split(tmp_path, "train")


def test_a_renumbered_class_is_known_by_its_images_but_one_duplicate_is_not(tmp_path):
    forms.write_labelled_pickles(tmp_path, "", first_ids=(0, 0, 0))
    content = forms.labelled("test", 0)
    content["data"][0] = forms.pixels("cat")[0]
    (tmp_path / "test.pickle").write_bytes(pickle.dumps(content))
    assert load_split(tmp_path, "test").classes == ("0", "1")
    content["data"][:3] = forms.pixels("cat")
    (tmp_path / "test.pickle").write_bytes(pickle.dumps(content))
    with pytest.raises(DataError, match=r"Class 2 is in both .*train\.pickle and .*test\.pickle"):
        load_split(tmp_path, "test")


def test_code_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "train.pickle").write_bytes(pickle.dumps({"data": MakesFolder()}))
    with pytest.raises(DataError, match=r"train\.pickle asks for \w+\.mkdir"):
        load_split(tmp_path, "train")
    assert not (tmp_path / "ran").exists()


IMAGES = forms.pixels("ant")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "holds a list"),
        ({"data": np.array([None])}, "array of type object"),
        ({"data": IMAGES / 255, "labels": [0, 0, 0]}, "not a uint8 array"),
        ({"data": IMAGES.transpose(0, 3, 1, 2), "labels": [0, 0, 0]}, r"shape \(N, H, W, 3\)"),
        ({"data": IMAGES}, "'labels' is empty or"),
        ({"data": IMAGES, "labels": [0, 0]}, "3 images but 2 labels"),
        ({"image_data": IMAGES}, "no dictionary 'class_dict'"),
        ({"image_data": IMAGES, "class_dict": {"ant": []}}, "class 'ant' is empty"),
        ({"image_data": IMAGES, "class_dict": {"ant": [0, 3]}}, "class 'ant' repeats a row or"),
    ],
)
def test_wrong_content_is_described(tmp_path, content, message):
    (tmp_path / "train.pickle").write_bytes(pickle.dumps(content))
    with pytest.raises(DataError, match=rf"train\.pickle.*{message}"):
        load_split(tmp_path, "train")


def test_a_truncated_pickle_is_named(tmp_path):
    whole = forms.python2_dumps(forms.labelled("train", 0))
    for length in (0, 30, len(whole) // 2, len(whole) - 1):
        (tmp_path / "train.pickle").write_bytes(whole[:length])
        with pytest.raises(DataError, match=r"train\.pickle is cut short"):
            load_split(tmp_path, "train")
