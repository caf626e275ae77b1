"""The demo's picture, as SVG, which needs no plotting library."""

from itertools import product

import numpy as np

from ..scoring import interval
from .images import CUES, N_WAY, SIZE, CueImages

TITLE = "Synthetic 5-way tasks on unseen classes. Each column is a class."
_ZOOM, _SHOWN = 3, 3


def picture(images: CueImages, scores: dict[str, np.ndarray]) -> str:
    """One test task for each cue, above a bar for each model."""
    pixels = (255 * images.pixels(np.random.default_rng(0), np.arange(len(CUES)))).int().tolist()
    tile = SIZE * _ZOOM + 3
    parts = [_text(20, 26, TITLE)]
    for task, cue in enumerate(CUES):
        left = 20 + task * (N_WAY * tile + 25)
        parts.append(_text(left, 54, f"{cue} decides"))
        for row, column, y, x in product(range(_SHOWN), range(N_WAY), range(SIZE), range(SIZE)):
            colour = "#" + bytes(pixels[task][row][column][y][x]).hex()
            corner = left + column * tile + x * _ZOOM, 62 + row * tile + y * _ZOOM
            parts.append(_box(*corner, _ZOOM, _ZOOM, colour))
    parts.append(_text(20, 250, "5-shot accuracy, % ± 95% interval"))
    for row, (name, accuracies) in enumerate(scores.items()):
        top, accuracy = 264 + 30 * row, interval(accuracies)
        colour = "#1f77b4" if name == "MATE" else "#aaaaaa"
        parts += [_text(20, top + 16, name), _box(230, top, 5 * accuracy.mean, 22, colour)]
        parts.append(_text(238 + 5 * accuracy.mean, top + 16, f"{accuracy}"))
    width, height = 860, 280 + 30 * len(scores)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="15" shape-rendering="crispEdges">'
        f"{_box(0, 0, width, height, 'white')}{''.join(parts)}</svg>"
    )


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, words: str) -> str:
    return f'<text x="{x}" y="{y}">{words}</text>'
