"""A synthetic data set that is small enough to train on in a test."""

import numpy as np
from PIL import Image


def write(root, size=16, images=24, seed=0):
    rng = np.random.default_rng(seed)
    for split in ("train", "val", "test"):
        for label in range(6):
            folder = root / split / f"{split}{label}"
            folder.mkdir(parents=True)
            pattern = np.kron(rng.integers(80, 176, (2, 2, 3)), np.ones((size // 2, size // 2, 1)))
            for index in range(images):
                pixels = pattern + rng.normal(0, 30, 3) + rng.normal(0, 30, pattern.shape)
                Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / f"{index}.png")
    return root
