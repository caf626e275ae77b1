"""Drawing episodes from one data set or several."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .load import Split
from .preprocess import Preprocess


class Batch(NamedTuple):
    """Episodes: images (T, rows, 3, H, W) and labels (T, rows) from 0 to n_way − 1.

    Examples:
        >>> batch = Batch.of(torch.zeros(8, 1 + 6, 5, 3, 32, 32), n_shot=1)
        >>> batch.support_labels[0], batch.query_images.shape
        (tensor([0, 1, 2, 3, 4]), torch.Size([8, 30, 3, 32, 32]))
    """

    support_images: Tensor
    support_labels: Tensor
    query_images: Tensor
    query_labels: Tensor

    @classmethod
    def of(cls, images: Tensor, n_shot: int) -> "Batch":
        """From (T, n_shot + n_query, n_way, …): images, or anything else with a row an image."""
        tasks, per_class, n_way = images.shape[:3]
        labels = torch.arange(n_way, device=images.device)
        support, query = images[:, :n_shot].flatten(1, 2), images[:, n_shot:].flatten(1, 2)
        return cls(
            support, labels.repeat(tasks, n_shot), query, labels.repeat(tasks, per_class - n_shot)
        )


class Episodes:
    """A source of episodes. Each comes from one of the splits, chosen with equal chance.

    The images stay on `device` as uint8. Exact copies within a class count once, so that support
    and query never share an image.

    Args:
        splits: From `load_split`, all with the same image size.
        n_way: Classes in an episode.
        n_shot: Support images for each class.
        n_query: Query images for each class.
        preprocess: The default is MetaOptNet's for the image size.
        device: Where the images are kept.

    Raises:
        DataError: A split has too few classes, or a class too few images.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> images = rng.integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
        >>> split = Split(images, np.arange(2).repeat(10), ("cat", "dog"))
        >>> Episodes(split, n_way=2, n_shot=3, n_query=4).batch(rng, 8).support_images.shape
        torch.Size([8, 6, 3, 32, 32])
    """

    def __init__(
        self,
        splits: Split | Sequence[Split],
        n_way: int = 5,
        n_shot: int = 5,
        n_query: int = 15,
        preprocess: Preprocess | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        splits = [splits] if isinstance(splits, Split) else splits
        if n_way < 2 or n_shot < 1 or n_query < 1:
            raise ValueError(
                "An episode needs at least 2 classes, 1 shot and 1 query; got "
                f"{n_way}, {n_shot} and {n_query}."
            )
        self.n_way, self.n_shot, self.n_query = n_way, n_shot, n_query
        self.preprocess = preprocess or Preprocess.for_size(splits[0].images.shape[1])
        self.sets: list[list[np.ndarray]] = []  # the rows of each class of each split
        start = 0
        for split in splits:
            self.sets.append([rows + start for rows in self._rows_by_class(split)])
            start += len(split.images)
        images = (
            splits[0].images if len(splits) == 1 else np.concatenate([s.images for s in splits])
        )
        self.images = torch.from_numpy(images).to(device)
        self.classes = [name for split in splits for name in split.classes]

    def draw(self, rng: np.random.Generator, count: int) -> Tensor:
        """Rows of `images`, (count, n_shot + n_query, n_way), with the support set first."""
        episodes = []
        for _ in range(count):
            classes = self.sets[rng.integers(len(self.sets))]
            chosen = rng.choice(len(classes), self.n_way, replace=False)
            per_class = self.n_shot + self.n_query
            episodes.append([rng.choice(classes[c], per_class, replace=False) for c in chosen])
        return self._tensor(np.array(episodes).swapaxes(1, 2))

    def batch(self, rng: np.random.Generator, count: int, augment: bool = False) -> Batch:
        """`count` preprocessed episodes. Augmentation draws from torch's own generator."""
        images = self.preprocess(self.images[self.draw(rng, count)], augment)
        return Batch.of(images, self.n_shot)

    def whole_classes(
        self, rng: np.random.Generator, count: int, rotations: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`count` augmented images, and their labels as indices into `classes`.

        With `rotations`, each image is turned k quarters, and its label is 4 × its class + k.
        """
        classes = [rows for classes in self.sets for rows in classes]
        labels = rng.integers(len(classes), size=count)
        places = rng.integers([len(classes[label]) for label in labels])
        rows = np.array([classes[label][at] for label, at in zip(labels, places, strict=True)])
        images = self.images[self._tensor(rows)]
        if rotations:
            turns = rng.integers(4, size=count)
            turned = torch.stack([images.rot90(k, (1, 2)) for k in range(4)], 1).flatten(0, 1)
            images, labels = turned[self._tensor(4 * np.arange(count) + turns)], 4 * labels + turns
        return self.preprocess(images, True), self._tensor(labels)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(
            self.images.device, non_blocking=True
        )

    def _rows_by_class(self, split: Split) -> list[np.ndarray]:
        if len(split.classes) < self.n_way:
            raise DataError(
                f"A {self.n_way}-way episode needs {self.n_way} classes, but the split has "
                f"{len(split.classes)}: {', '.join(split.classes[:8])}. Lower the way."
            )
        distinct: list[dict[int, int]] = [{} for _ in split.classes]
        for row, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            distinct[label].setdefault(zlib.crc32(image.tobytes()), row)
        needed = self.n_shot + self.n_query
        for name, rows in zip(split.classes, distinct, strict=True):
            if len(rows) < needed:
                raise DataError(
                    f"Class {name!r} has {len(rows)} distinct images, but {self.n_shot} shots and "
                    f"{self.n_query} queries need {needed}. Add images, or lower the shots or the "
                    "queries."
                )
        return [np.array(list(rows.values())) for rows in distinct]
