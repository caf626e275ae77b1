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


def write_deep(root, images, suffix="tif"):
    import imagecodecs

    def ppm(image):
        header = f"P{3 + image.ndim} {image.shape[1]} {image.shape[0]} 65535\n"
        return header.encode() + image.astype(">u2").tobytes()

    encoders = {"tif": imagecodecs.tiff_encode, "png": imagecodecs.png_encode, "ppm": ppm}
    encode = encoders.get(suffix, imagecodecs.jpeg2k_encode)
    for split, image in zip(("train", "test"), images, strict=True):
        (root / split / split).mkdir(parents=True)
        (root / split / split / f"image.{suffix}").write_bytes(encode(image))
    return [load_split(root, split).images[0] for split in ("train", "test")]


@pytest.mark.parametrize("suffix", ["tif", "png", "ppm", "jp2"])
@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_images_fill_the_range_and_keep_their_relative_brightness(
    tmp_path, bits, colour, suffix
):
    bright = forms.pixels("ant")[0] if colour else forms.pixels("ant")[0][..., :1].repeat(3, 2)
    expected = [bright // 8, bright]
    stored = [(one if colour else one[..., 0]).astype("u2") << (bits - 8) for one in expected]
    np.testing.assert_array_equal(write_deep(tmp_path, stored, suffix), expected)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("i2", -1024, 1016), ("u2", 32768, 33788), ("f4", 0.0, 1.0)]
)
def test_signed_offset_and_floating_values_are_stretched(tmp_path, dtype, low, high):
    ramp = np.linspace(low, high, 256).reshape(16, 16).astype(dtype)
    found = write_deep(tmp_path, [ramp, ramp])[0]
    np.testing.assert_array_equal(found[..., 0].ravel(), np.arange(256))


def test_a_hot_pixel_does_not_darken_the_data_set(tmp_path):
    image = np.random.default_rng(0).integers(4096, size=(128, 128), dtype="u2")
    image[0, 0] = 65535
    assert write_deep(tmp_path, [image, image])[0].mean() == pytest.approx(127.5, abs=2)


@pytest.mark.parametrize("mode", ["I;16", "RGB"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_rotation_is_applied_once_at_any_depth(tmp_path, mode, suffix):
    stored = forms.pixels("ant")[0][..., 0]
    image = Image.fromarray(stored.astype("u2") << 8 if mode == "I;16" else stored).convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    found = load_alone(tmp_path, image, suffix, exif=exif)
    np.testing.assert_array_equal(found[..., 0], np.rot90(stored, -1))


@pytest.mark.parametrize(("ink", "paper"), [(255, 0), (0, 255)])
def test_an_icon_stands_out_from_its_transparent_background(tmp_path, ink, paper):
    icon = Image.new("LA", (8, 8), (ink, 0))
    icon.paste((ink, 255), (0, 0, 8, 2))
    assert load_alone(tmp_path, icon)[:, 0, 0].tolist() == [ink] * 2 + [paper] * 6


@pytest.mark.parametrize(
    ("suffix", "kind"),
    [("jpe", "JPEG"), ("HEIC", "HEIF"), ("heif", "HEIF"), ("tga", "TGA"), ("jpg_large", "JPEG")],
)
def test_rarer_formats_and_names(tmp_path, suffix, kind):
    import pillow_heif

    pillow_heif.register_heif_opener()
    image = load_alone(tmp_path, Image.new("RGB", (64, 64), (200, 90, 30)), suffix, format=kind)
    np.testing.assert_allclose(image.mean((0, 1)), (200, 90, 30), atol=3)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    assert (load_alone(tmp_path, Image.new("L", (16320, 12240), 90), "jpg") == 90).all()
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("name", ["scan.dcm", "photo.CR2", "drawing.eps"])
def test_an_image_that_we_cannot_decode_is_named(tmp_path, name):
    Image.new("L", (8, 8)).save(forms.write_split_folders(tmp_path) / "val/eel" / name, "EPS")
    with pytest.raises(DataError, match=f"{name} cannot be read"):
        load_split(tmp_path, "val")


def test_a_stack_of_pages_is_named(tmp_path):
    page = Image.new("L", (8, 8))
    with pytest.raises(DataError, match="stack of pages"):
        load_alone(tmp_path, page, "tif", save_all=True, append_images=[page])
