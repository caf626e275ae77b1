"""Accuracy on seeded episodes, and its interval."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .. import MATEModel, Task
from .data import Batch, Episodes
from .network import BackboneWithHead

# Pixels in one backbone call: a CPU is fastest while the activations fit its cache.
_PIXELS = {"cpu": 2**17, "other": 2**22}
_EPISODES_IN_A_HEAD_CALL = 16
_IMAGES_FOR_A_CENTRE = 4096


class Interval(NamedTuple):
    mean: float
    half_width: float

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}.2f} ± {self.half_width:.2f}"


def interval(values: np.ndarray) -> Interval:
    """The mean and its 95% interval. For a paired comparison, pass the differences.

    Raises:
        ValueError: There are fewer than 2 values.

    Examples:
        >>> f"{interval(np.array([70.0, 80.0, 75.0]))}"
        '75.00 ± 5.66'
    """
    if len(values) < 2:
        raise ValueError("An interval needs at least 2 episodes.")
    return Interval(float(values.mean()), float(1.96 * values.std(ddof=1) / len(values) ** 0.5))


def _images_in_a_call(episodes: Episodes, most: int | None) -> int:
    pixels = _PIXELS["cpu" if episodes.images.is_cpu else "other"]
    count = max(8, pixels // (episodes.preprocess.size or episodes.images.shape[1]) ** 2)
    return min(count, most or count)


@torch.no_grad()
def features_once(
    network: BackboneWithHead, episodes: Episodes, rows: Tensor, most_images: int | None = None
) -> tuple[Tensor, Tensor]:
    """`network.features` of each distinct image in `rows`, and each row's place among them."""
    network.eval()
    distinct, places = rows.unique(return_inverse=True)
    chunks = distinct.split(_images_in_a_call(episodes, most_images))
    features = [network.features(episodes.preprocess(episodes.images[c])) for c in chunks]
    return torch.cat(features), places


def set_centre(network: BackboneWithHead, episodes: Episodes, most_images: int) -> None:
    """From images that are spread evenly over the data, and not augmented."""
    total = len(episodes.images)
    count = min(total, _IMAGES_FOR_A_CENTRE)
    rows = torch.arange(count, device=episodes.images.device) * total // count
    features, _ = features_once(network, episodes, rows, most_images)
    network.centre = torch.nn.functional.normalize(features.float(), dim=1).mean(0)


@torch.no_grad()
def score(
    network: BackboneWithHead,
    episodes: Episodes,
    rows: Tensor,
    other_task: bool = False,
    advance: Callable[[int], object] = lambda count: None,
    most_images: int | None = None,
) -> np.ndarray:
    """The accuracy, in percent, of each episode in `rows`, which come from `episodes.draw`.

    With `other_task`, each episode is conditioned on the support set of the one before it.
    `most_images` bounds each call of the backbone.
    """
    if other_task and not network.sees_the_task:
        raise ValueError("This model ignores the task, so another task's embedding means nothing.")
    n_shot, in_a_call = episodes.n_shot, _images_in_a_call(episodes, most_images)
    if network.sees_the_task:
        table, places = features_once(network, episodes, rows[:, :n_shot], most_images)
        places = places.roll(int(other_task), 0)
        step = max(1, in_a_call // rows[0].numel())
    else:
        table, places = features_once(network, episodes, rows, most_images)
        step = _EPISODES_IN_A_HEAD_CALL
    accuracies = []
    for some_rows, some_places in zip(rows.split(step), places.split(step), strict=True):
        features = table[some_places]
        if network.sees_the_task:
            net, first = cast(MATEModel, network.net), Batch.of(features, n_shot)
            task = net.embed_features(first.support_images, first.support_labels)
            features = _conditioned(net, task, episodes, some_rows, most_images)
        accuracies.append(_hits(network, features, n_shot))
        advance(len(some_rows))
    return _percent(accuracies, rows, n_shot)


@torch.no_grad()
def score_refined(
    network: BackboneWithHead,
    episodes: Episodes,
    rows: Tensor,
    other_task: bool = False,
    advance: Callable[[int], object] = lambda count: None,
) -> np.ndarray:
    """As `score`, with each episode's task refined. A plain backbone is wrapped for that."""
    net = network.wrapped(episodes.preprocess(episodes.images[:2]))
    n_shot, accuracies = episodes.n_shot, []
    for own, other in zip(rows, rows.roll(int(other_task), 0), strict=True):
        support, labels, *_ = Batch.of(episodes.preprocess(episodes.images[other[None]]), n_shot)
        task = net.embed_task(support, labels, chunk_size=_images_in_a_call(episodes, None))
        features = _conditioned(net, net.refine(task, support, labels), episodes, own[None], None)
        accuracies.append(_hits(network, features, n_shot))
        advance(1)
    return _percent(accuracies, rows, n_shot)


def _conditioned(
    net: MATEModel, task: Task, episodes: Episodes, rows: Tensor, most_images: int | None
) -> Tensor:
    parts = episodes.images[rows.flatten(1)].split(_images_in_a_call(episodes, most_images), 1)
    features = torch.cat([net(episodes.preprocess(part), task=task) for part in parts], 1)
    return features.unflatten(1, rows.shape[1:])


def _hits(network: BackboneWithHead, features: Tensor, n_shot: int) -> Tensor:
    support, labels, query, answers = Batch.of(features, n_shot)
    return (network.logits(query, support, labels).argmax(2) == answers).sum(1)


def _percent(hits: list[Tensor], rows: Tensor, n_shot: int) -> np.ndarray:
    return 100 * (torch.cat(hits).cpu().numpy() / rows[0, n_shot:].numel())
