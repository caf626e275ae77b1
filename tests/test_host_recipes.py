"""easyfsl, with the real package. The other recipes are the code blocks of docs/hosts.md."""

import pytest
import torch
from easyfsl.methods import BDCSPN, MatchingNetworks, PrototypicalNetworks, SimpleShot
from oracle import episode, trained
from torch.testing import assert_close


@pytest.mark.parametrize(
    "method",
    [PrototypicalNetworks, SimpleShot, BDCSPN, lambda b: MatchingNetworks(b, feature_dimension=24)],
)
def test_easyfsl_classifies_with_conditioned_features(method):
    net, (support, _, query) = trained(dtype=torch.float32).eval(), episode(dtype=torch.float32)
    labels = torch.arange(3).repeat(2)
    classifier, task = method(net).eval(), net.embed_task(support, labels)
    scores = []
    for backbone in (net.conditioned(task), net.specialize(task), net.unwrap()):
        classifier.backbone = backbone
        classifier.process_support_set(support, labels)
        scores.append(torch.cat([classifier(image[None]) for image in query]))
    assert_close(scores[0], scores[1])
    assert not torch.allclose(scores[0], scores[2])
