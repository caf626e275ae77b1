"""Pictures of a run: learning curves, task embeddings, and the SVM's attention."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import MATEEmbedder
from ..data import Batch
from ..scoring import features_once
from ..training.folder import RunFolder
from .compare import Protocol, TrainedRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_run(model: TrainedRun, protocol: Protocol) -> list[Path]:
    source, rows = model.episodes(protocol)
    table, places = features_once(model.network, source, rows[:, : protocol.shot])
    features, labels, _, _ = Batch.of(table[places], protocol.shot)
    class_of = torch.empty(len(source.images), dtype=torch.long)
    for label, members in enumerate(rows for classes in source.sets for rows in classes):
        class_of[members] = label
    images = source.images[rows[0, : protocol.shot]].cpu().numpy()
    figures = {
        "embeddings": embeddings(features, labels, class_of[rows[:, 0].cpu()], source.classes),
        "attention": attention(images, MATEEmbedder().attention(features[0], labels[0])),
    }
    if model.folder.metrics():
        figures["curves"] = curves(model.folder)
    paths = [model.folder.path / f"{model.stage}-{name}.png" for name in figures]
    for path, figure in zip(paths, figures.values(), strict=True):
        figure.savefig(path, dpi=110)
    return paths


def curves(folder: RunFolder) -> "Figure":
    rows = folder.metrics()
    stages = list(dict.fromkeys(row["stage"] for row in rows))
    figure = _figure(5 * len(stages), 6)
    axes = figure.subplots(2, len(stages), squeeze=False, sharex="col")
    for (top, bottom), stage in zip(axes.T, stages, strict=True):
        for axis, key, style, label in (
            (top, "loss", "-", "training"),
            (bottom, "accuracy", "-", "training batches"),
            (bottom, "val_accuracy", "o-", "validation episodes"),
        ):
            points = [(r["step"], r[key]) for r in rows if r["stage"] == stage and key in r]
            axis.plot(*np.reshape(points, (-1, 2)).T, style, label=label)
        top.set(title=f"{stage} stage", ylabel="loss")
        bottom.set(xlabel="step", ylabel="accuracy, %")
        bottom.legend()
    return figure


def embeddings(
    features: torch.Tensor, labels: torch.Tensor, classes: torch.Tensor, names: list[str]
) -> "Figure":
    """Each episode's embedding on two principal components, coloured by its classes."""
    figure = _figure(10, 5)
    first, second = (
        classes.flatten().bincount().argsort(descending=True, stable=True)[:2]
    ).tolist()
    has_first, has_second = (classes == first).any(1), (classes == second).any(1)
    groups = {
        "neither": (~has_first & ~has_second, "0.75"),
        f"with {names[first]}": (has_first & ~has_second, "C0"),
        f"with {names[second]}": (~has_first & has_second, "C1"),
        "with both": (has_first & has_second, "C2"),
    }
    embedders = {"mean embedding": MATEEmbedder("uniform"), "MATE embedding": MATEEmbedder()}
    for axis, (title, embedder) in zip(figure.subplots(1, 2), embedders.items(), strict=True):
        vectors = embedder(features, labels).cpu()
        left, sizes, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
        points = left[:, :2] * sizes[:2]
        for name, (members, colour) in groups.items():
            axis.scatter(*points[members].T.numpy(), s=14, color=colour, label=name)
        axis.set(title=title, xlabel="principal component 1", ylabel="principal component 2")
    handles, titles = axis.get_legend_handles_labels()
    legend = figure.legend(handles, titles, title="episodes", loc="outside right center")
    for text in legend.get_texts():
        text.set_parse_math(False)  # class names are the user's
    return figure


def attention(images: np.ndarray, weights: torch.Tensor) -> "Figure":
    """A (shots, classes, H, W, 3) support set with each image's share, and the whole of G."""
    shots, ways = images.shape[:2]
    by_class = weights.unflatten(0, (shots, ways)).transpose(0, 1).cpu()
    shares = by_class.sum(2) / by_class.sum()
    figure = _figure(1.1 * shots + 6, 1.2 * ways + 0.5)
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[1.1 * shots, 6])[0]
    left.suptitle("Share of an SVM's attention (a class a row)")
    for (way, shot), axis in np.ndenumerate(left.subplots(ways, shots, squeeze=False)):
        axis.imshow(images[shot, way])
        axis.set_title(f"{shares[way, shot]:.1%}", fontsize=9)
        axis.set_axis_off()
    axis = right.subplots()
    ceiling = np.quantile(by_class.numpy(), 0.99)
    heat = axis.imshow(
        by_class.flatten(0, 1).numpy(), aspect="auto", interpolation="nearest", vmax=ceiling
    )
    axis.set(title="G", xlabel="feature", ylabel="support image, class by class")
    right.colorbar(heat)
    return figure


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")
