"""Recognising classes by their images, whatever they are called and however they were saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .load import Split

# Checkpoints store prints, so these two and the projection are part of their format.
_SIDE, _LENGTH = 8, 32
_PROBES = 64
_COPY_DISTANCE = 0.3  # as a share of the usual distance to the nearest other image of the class
_SHARED = 0.1  # fewer copies are let through: CIFAR-100 has some under two labels


@dataclass(frozen=True)
class ClassPrints:
    """For each class, its name and 32 numbers an image: a random projection of a thumbnail."""

    classes: tuple[tuple[str, Tensor], ...] = ()

    @classmethod
    def of(cls, splits: Sequence[Split]) -> "ClassPrints":
        return cls(tuple(one for split in splits for one in _classes(split)))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ClassPrints":
        prints = stored["prints"].split(stored["sizes"]) if stored["sizes"] else ()
        return cls(tuple(zip(stored["names"], prints, strict=True)))

    def stored(self) -> dict[str, Any]:
        return {
            "names": [name for name, _ in self.classes],
            "sizes": [len(prints) for _, prints in self.classes],
            "prints": self._all(),
        }

    def __or__(self, other: "ClassPrints") -> "ClassPrints":
        distinct = {one[1].numpy().tobytes(): one for one in (*other.classes, *self.classes)}
        return ClassPrints(tuple(distinct.values()))

    def also_in(self, other: "ClassPrints") -> list[str]:
        """The names of our classes that `other` has too, whole or in part."""
        ours = {index for index, _ in self._copied_in(other)}
        ours |= {index for _, index in other._copied_in(self)}
        return [self.classes[index][0] for index in sorted(ours)]

    def _all(self) -> Tensor:
        return torch.cat([torch.empty(0, _LENGTH).half(), *(prints for _, prints in self.classes)])

    def _copied_in(self, other: "ClassPrints") -> Iterator[tuple[int, int]]:
        """Each class that has enough copies in `other`, and the class there that has the most."""
        if not other.classes:
            return
        theirs = other._all().double()
        owners = torch.repeat_interleave(torch.tensor([len(prints) for _, prints in other.classes]))
        for index, (_, prints) in enumerate(self.classes):
            distinct = prints.double().unique(dim=0)
            probes = distinct[:: -(-len(distinct) // _PROBES)]
            usual = torch.cdist(probes, distinct).kthvalue(min(2, len(distinct))).values.median()
            distance, nearest = torch.cdist(probes, theirs).min(1)
            copies = nearest[distance <= _COPY_DISTANCE * usual]
            if len(copies) > max(1, _SHARED * len(probes)):
                yield index, int(owners[copies].mode().values)


def _classes(split: Split) -> Iterator[tuple[str, Tensor]]:
    # RandomState's stream is the one that NumPy promises never to change.
    projection = torch.from_numpy(np.random.RandomState(0).randn(3 * _SIDE**2, _LENGTH)).float()
    prints = []
    for images in torch.from_numpy(split.images).split(256):
        small = F.interpolate(images.movedim(-1, 1), _SIDE, mode="bilinear", antialias=True)
        prints.append(((small.flatten(1) / 255 - 0.5) @ projection).half())
    every = torch.cat(prints)
    for label, name in enumerate(split.classes):
        yield name, every[torch.from_numpy(split.labels == label)]
