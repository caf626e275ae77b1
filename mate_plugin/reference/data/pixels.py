"""Decoding one image file to upright 8-bit RGB."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from .errors import DataError
from .tree import Node

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_PIXELS = 500_000_000
# A file with one of these is an image: it is read, or named in an error.
IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in """
    jpg jpeg jpe jfif jif mpo jp2 j2k jpf jpx png apng webp avif heic heif hif gif bmp dib tif tiff
    ppm pgm pbm pnm pfm tga pcx qoi psd sgi jxl svg eps exr hdr dcm dicom dng cr2 cr3 nef arw raf
    orf rw2
    """.split()  # noqa: SIM905
)
# Pillow's raster formats. Some of its others start a program, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_RARE_FORMATS = ("DIB", "TGA", "PCX", "QOI", "PSD", "SGI")  # too easily mistaken for other files
_DECODED_SMALLER_ABOVE = 180_000_000
_ONE_OPENING_AT_A_TIME = threading.Lock()


class Levels(NamedTuple):
    """The pixel values that become black and white, for images of more than 8 bits."""

    black: float
    white: float

    @classmethod
    def of(cls, files: Iterable[Node]) -> "Levels":
        """One pair for all `files`, so that a dim image stays dimmer than a bright one.

        Files do not say how many of their 16 bits the camera filled, so the values must.
        """
        ends, whole = [], True
        for file in files:
            with open_image(file) as image:
                values = _deep_values(image, file)
            if values is not None:  # a few dead or hot pixels do not count
                ends.append(np.quantile(values, (1e-4, 1 - 1e-4), method="nearest"))
                whole &= values.dtype.kind != "f"
        low, high = float(np.min(ends)), float(np.max(ends))
        top = next((2**bits for bits in (8, 10, 12, 14, 16) if high < 2**bits), None)
        if whole and top and low >= 0 and (high == low or high - low >= top / 8):
            return cls(0, top)
        return cls(low, high if high > low else low + 1)


def levels_of(files: Sequence[Node]) -> Levels | None:
    """`None` if no file has more than 8 bits."""
    for file in files:
        with open_image(file) as image:
            if _deep_values(image, file) is not None:
                return Levels.of(files)
    return None


def read_rgb(file: Node, size: int | None, levels: Callable[[], Levels]) -> np.ndarray:
    """uint8 (size, size, 3), or the whole image if `size` is None."""
    from PIL import ExifTags, Image, ImageOps

    with open_image(file) as image:
        if image.format == "TIFF" and _is_stack(image):
            raise ValueError("it is a stack of pages, and each needs a file of its own")
        if size and image.width * image.height > _DECODED_SMALLER_ABOVE:
            image.draft(None, (4 * size, 4 * size))
        if (values := _deep_values(image, file)) is not None:
            black, white = levels()
            scaled = (values.astype(np.float32) - black) * (256 / (white - black))
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
            image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = _on_a_background(image.convert("RGBA"))
        return fit(image if image.mode == "RGB" else image.convert("RGB"), size)


def fit(image: "Picture", size: int | None) -> np.ndarray:
    """Scale the shorter side to `size` and keep the centre."""
    from PIL import Image, ImageOps

    if size and image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    return np.asarray(image)


def is_image(file: Node) -> bool:
    """By its extension, or else by its first bytes."""
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return True
    with file.open("rb") as stream:
        try:
            _open(stream, _FORMATS)
        except (OSError, ValueError):
            return False
    return True


@contextmanager
def open_image(file: Node) -> Iterator["Picture"]:
    from PIL import Image

    try:
        with file.open("rb") as stream, _open(stream, _FORMATS + _RARE_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
            yield image
    except (DataError, ImportError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders fails with its own types
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(
            f"{file} cannot be read as an image ({cause}). Replace or remove it."
        ) from error


def _open(stream: BinaryIO, formats: tuple[str, ...]) -> "Picture":
    """Pillow's own limit, a setting of the process, is below a 200-megapixel phone photo."""
    from PIL import Image

    _register_heif()
    with _ONE_OPENING_AT_A_TIME:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(stream, formats=formats)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@functools.cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _is_stack(image: "Picture") -> bool:
    """Further pages of another size are previews."""
    if not getattr(image, "is_animated", False):
        return False
    size = image.size
    image.seek(1)
    same = image.size == size
    image.seek(0)
    return same


def _deep_values(image: "Picture", file: Node) -> np.ndarray | None:
    """(H, W) or (H, W, 3) for an image of more than 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not np.isfinite(values).all():
            raise ValueError("some of its pixels are NaN or infinite")
        return values
    if (colours := _deep_colours(image, file)) is None or colours.dtype.itemsize == 1:
        return None
    if colours.shape[:2] != (image.height, image.width):  # stored plane by plane
        colours = np.moveaxis(colours, 0, -1)
    if image.mode == "CMYK" or (image.mode.endswith("A") and np.ptp(colours[..., -1])):
        return None  # a drawing, which fills its range
    return colours[..., :3] if colours.shape[2] >= 3 else colours[..., 0]


def _deep_colours(image: Any, file: Node) -> np.ndarray | None:
    """Of a colour image, Pillow keeps only the upper 8 bits."""
    layout = str(getattr(image, "tile", ""))
    if not any(sign in layout for sign in (";16", "'jpeg2k'", "('RGB', 65535)")):
        return None
    import imagecodecs

    with file.open("rb") as stream:
        content = stream.read()
    if image.format == "PPM" and "ppm_plain" not in layout:
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
        return values.reshape(image.height, image.width, 3)
    codec = {"PNG": "png", "TIFF": "tiff", "JPEG2000": "jpeg2k"}.get(image.format)
    return getattr(imagecodecs, f"{codec}_decode")(content) if codec else None


def _on_a_background(image: "Picture") -> "Picture":
    """White, unless most of what is drawn is white too."""
    from PIL import Image

    alpha = np.asarray(image.getchannel("A"))
    light = np.asarray(image.convert("L")) >= 224
    colour = "black" if 2 * alpha.sum(where=light, dtype=int) > alpha.sum(dtype=int) else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
