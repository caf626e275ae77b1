"""A pretrained ResNet-18 on scikit-learn's handwritten digits."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F

from benchmarks.baselines import ridge
from mate_plugin import wrap_backbone
from mate_plugin.reference import load_backbone


@pytest.fixture(scope="module")
def backbone():
    try:
        return load_backbone("timm/resnet18.a1_in1k")[0]
    except OSError:
        pytest.skip("needs the pretrained weights")


def digits(classes, each, seed):
    data, rng = load_digits(), np.random.default_rng(seed)
    rows = np.stack([rng.choice(np.flatnonzero(data.target == c), each, False) for c in classes], 1)
    images = torch.tensor(data.images[rows.ravel(), None] / 4 - 2).float().expand(-1, 3, -1, -1)
    return F.interpolate(images, 64, mode="bilinear"), torch.arange(len(classes)).repeat(each)


@torch.no_grad()
def test_refinement_gains_from_the_tasks_own_classes(backbone):
    episodes = [digits(range(start, 10, 2), 35, seed) for seed in (0, 1) for start in (0, 1)]
    net = wrap_backbone(backbone, episodes[0][0])
    own = [net.refine(net.embed_task(x[:25], y[:25]), x[:25], y[:25]) for x, y in episodes]

    def accuracy(tasks):
        hits = []
        for (images, labels), task in zip(episodes, tasks, strict=True):
            features = net(images, task=task)
            hits.append(ridge(features[:25], labels[:25], features[25:]).argmax(1) == labels[25:])
        return 100 * torch.cat(hits).float().mean()

    assert accuracy(own) > max(accuracy([None] * 4), accuracy(own[::-1])) + 2
