"""One place where FiLM goes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Site:
    paths: tuple[str, ...]  # every name the norm is registered under
    kind: type  # its class, when the rest was found out
    channels: int
    channel_axis: int
    has_shift: bool = True  # a norm with no bias, such as RMSNorm, gets the scale alone
    foldable: bool = True  # does changing its weight and bias equal FiLM?
    row_axis: int = 0
    # Whether an image's rows lie together (batch × tokens) or interleaved (tokens × batch).
    row_order: Literal["together", "interleaved"] | None = "together"

    @property
    def path(self) -> str:
        return self.paths[0]
