"""Any image comes out as upright 8-bit RGB, at one size for the whole data set."""

import data_forms as forms
import numpy as np
import pytest
from data_forms import cache  # noqa: F401
from PIL import ExifTags, Image

from mate_plugin.reference.data import DataError, load_split


def load_alone(root, image, suffix="png", image_size=None, **options):
    (root / "train/one").mkdir(parents=True)
    image.save(root / f"train/one/image.{suffix}", **options)
    return load_split(root, "train", image_size=image_size).images[0]


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "jpg", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("P", (10, 200, 30), "gif", (10, 200, 30)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 0x4000, "png", (64, 64, 64)),
        ("I;16B", 0x4000, "tif", (64, 64, 64)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (7, 255), "png", (7, 7, 7)),
    ],
)
def test_colour_modes(tmp_path, mode, colour, suffix, expected):
    image = load_alone(tmp_path, Image.new(mode, (8, 8), colour), suffix)
    np.testing.assert_array_equal(image, np.full((8, 8, 3), expected))


def test_exif_rotation_is_applied(tmp_path):
    stored = forms.pixels("ant")[0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = load_alone(tmp_path, Image.fromarray(stored), exif=exif)
    np.testing.assert_array_equal(image, np.rot90(stored, -1))


def test_a_wide_image_is_cropped_and_not_squeezed(tmp_path):
    wide = Image.new("RGB", (90, 20), "red")
    wide.paste("blue", (30, 0, 60, 20))
    image = load_alone(tmp_path, wide, image_size=10)
    np.testing.assert_array_equal(image, np.full((10, 10, 3), (0, 0, 255)))


@pytest.mark.parametrize(("size", "expected"), [((128, 128), 128), ((129, 129), 84), ((8, 9), 84)])
def test_only_small_squares_keep_their_size(tmp_path, size, expected):
    assert load_alone(tmp_path, Image.new("RGB", size)).shape == (expected, expected, 3)


def test_one_odd_image_sets_the_size_of_every_split(tmp_path):
    forms.assert_loads(forms.write_split_folders(tmp_path))
    Image.new("RGB", (9, 9)).save(tmp_path / "test/gnu/odd.png")
    assert [load_split(tmp_path, split).images.shape[1] for split in forms.CLASSES] == [84] * 3


def test_pickles_are_resized_too(tmp_path):
    loaded = load_split(forms.write_ren_pickles(tmp_path), "val", image_size=12)
    assert loaded.images.shape == (6, 12, 12, 3)


@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_broken_image_is_named(tmp_path, kept_bytes):
    file = forms.write_split_folders(tmp_path) / "val/eel/eel1.png"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(DataError, match=r"eel1\.png cannot be read.*Replace or remove"):
        load_split(tmp_path, "val")
