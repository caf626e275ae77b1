"""Fetching the CIFAR-100 archive, from which CIFAR-FS is made."""

import hashlib
import http.client
import urllib.request
from pathlib import Path
from typing import BinaryIO

from ...files import atomic_write
from .cache import cache_folder
from .errors import DataError

CIFAR_100_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
CIFAR_100_MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 16


def download_cifar_100() -> Path:
    """The archive in the cache folder, fetched unless a whole copy is there."""
    archive = cache_folder() / "cifar-100-python.tar.gz"
    if archive.is_file() and _md5_of(archive) == CIFAR_100_MD5:
        return archive
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(archive) as file:
            if (received := _fetch(CIFAR_100_URL, file)) != CIFAR_100_MD5:
                raise OSError(f"its md5 is {received}, not {CIFAR_100_MD5}")
    except (OSError, http.client.HTTPException) as error:
        raise DataError(
            f"Could not download {CIFAR_100_URL} to {archive.parent}: {error}. Try again, choose "
            "another folder with MATE_PLUGIN_CACHE, or fetch the file yourself and pass its path."
        ) from error
    return archive


def _md5_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _fetch(url: str, file: BinaryIO) -> str:
    """Copy `url` into `file` and return the md5 of what arrived."""
    from tqdm import tqdm

    md5 = hashlib.md5(usedforsecurity=False)
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        tqdm(
            desc="Downloading CIFAR-100",
            total=response.length,
            unit="B",
            unit_scale=True,
            disable=None,
        ) as progress,
    ):
        while chunk := response.read(CHUNK_BYTES):
            file.write(chunk)
            md5.update(chunk)
            progress.update(len(chunk))
    return md5.hexdigest()
