"""Images are decoded once, and the cache never gets in the way."""

import multiprocessing
import os
from pathlib import Path

import data_forms as forms
import numpy as np
import pytest
from data_forms import assert_loads, cache  # noqa: F401
from PIL import Image

from mate_plugin.reference.data import load_split
from mate_plugin.reference.data.cache import cache_folder


def test_a_second_load_opens_no_image(tmp_path, monkeypatch):
    assert_loads(forms.write_split_folders(tmp_path))
    monkeypatch.delattr(Image, "open")
    (tmp_path / "train/.DS_Store").touch()
    assert_loads(tmp_path)


def test_each_size_has_its_own_entry(tmp_path):
    forms.write_split_folders(tmp_path)
    sizes = [load_split(tmp_path, "val", image_size=size).images.shape[1] for size in (4, None, 4)]
    assert sizes == [4, 8, 4]


def test_changes_are_seen_and_replace_the_old_entry(tmp_path):
    file = forms.write_split_folders(tmp_path) / "val/dog/a.bmp"
    load_split(tmp_path, "val")
    entries = set(cache_folder().rglob("*"))
    for grey in (10, 20):
        Image.new("L", (8, 8), grey).save(file)
        os.utime(file, (grey, grey))
        assert np.unique(load_split(tmp_path, "val").images[0]).tolist() == [grey]
    file.unlink()
    assert_loads(tmp_path, {"val": ("dog", "eel")})
    (tmp_path / "val/eel").rename(tmp_path / "val/elk")
    assert_loads(tmp_path, {"val": ("dog", "elk")})
    assert set(cache_folder().rglob("*")) == entries


def test_an_edited_table_is_seen(tmp_path):
    assert_loads(forms.write_csv(tmp_path))
    (tmp_path / "val.csv").write_text("filename,label\ndog0.png,wolf")
    assert load_split(tmp_path, "val").classes == ("wolf",)


@pytest.mark.parametrize("kept_bytes", [0, 3, 400])
def test_a_damaged_entry_is_decoded_again(tmp_path, kept_bytes):
    assert_loads(forms.write_split_folders(tmp_path))
    for file in cache_folder().rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:kept_bytes])
    assert_loads(tmp_path)


def test_an_unwritable_cache_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MATE_PLUGIN_CACHE", str(tmp_path / "file/cache"))
    with pytest.warns(UserWarning, match="Set MATE_PLUGIN_CACHE"):
        assert_loads(forms.write_split_folders(tmp_path))


def test_two_processes_fill_the_cache_at_once(tmp_path):
    forms.write_split_folders(tmp_path)
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=assert_loads, args=(tmp_path,)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(30)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert [file.suffix for file in (cache_folder() / "decoded").iterdir()] == [".npz"] * 4
    assert_loads(tmp_path)


def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("MATE_PLUGIN_CACHE", "/chosen")
    assert cache_folder() == Path("/chosen")
    monkeypatch.delenv("MATE_PLUGIN_CACHE")
    assert cache_folder() == Path("/xdg/mate_plugin")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache/mate_plugin"
