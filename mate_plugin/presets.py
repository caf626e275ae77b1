"""The two designs of the adapter."""

from dataclasses import dataclass
from typing import Literal

PresetName = Literal["default", "paper"]


@dataclass(frozen=True)
class Preset:
    attention: Literal["svm", "relevance"]
    components: int | None  # principal components that the generators read; None: the embedding
    hidden_width: int | None  # of a generator; None: twice its layer's channels
    output_slope: float  # of the LeakyReLU on a generator's output; 1 is none
    starts_as_identity: bool  # or else with random generators and fresh second norms


PRESETS = {
    "default": Preset(
        "relevance", components=4, hidden_width=16, output_slope=1.0, starts_as_identity=True
    ),
    "paper": Preset(
        "svm", components=None, hidden_width=None, output_slope=0.1, starts_as_identity=False
    ),
}


def preset_called(name: str) -> Preset:
    if name not in PRESETS:
        raise ValueError(f"preset must be one of {tuple(PRESETS)}, got {name!r}.")
    return PRESETS[name]
