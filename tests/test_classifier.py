import copy
import enum
import io

import numpy as np
import pytest
import torch
from oracle import Net, trained
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize
from torch import nn
from torch.testing import assert_close

from mate_plugin import FewShotClassifier, wrap_backbone


class NormThenTanh(nn.BatchNorm2d):
    """It cannot absorb FiLM."""

    def forward(self, x):
        return super().forward(x).tanh()


def backbone_with(norm):
    return nn.Sequential(nn.Conv2d(3, 6, 3), norm, nn.ReLU(), nn.Flatten())


BACKBONES = {
    "plain": Net,
    "trained adapter": lambda: trained(dtype=torch.float32),
    "norm without weights": lambda: backbone_with(nn.GroupNorm(2, 6, affine=False)),
    "custom norm": lambda: backbone_with(NormThenTanh(6)),
}
each_backbone = pytest.mark.parametrize("build", BACKBONES.values(), ids=BACKBONES)


def colours(each, noise=0.5):
    """Three synthetic classes, each brighter in one channel."""
    ranks = torch.arange(3).repeat(each)
    return torch.eye(3)[ranks, :, None, None] + noise * torch.randn(3 * each, 3, 8, 8), ranks


@pytest.mark.parametrize("form", [list, np.array, lambda x: np.array(x, dtype=object)])
@pytest.mark.parametrize("names", [["pear", "apple", "fig é"], [10, -3, 7]])
def test_labels_come_back_as_they_were_given(names, form):
    (images, ranks), (new, answers) = colours(3), colours(4)
    classifier = FewShotClassifier(Net(), steps=2).fit(images, form([names[r] for r in ranks]))
    expected, probabilities = [names[r] for r in answers], classifier.predict_proba(new)
    assert classifier.predict(new).tolist() == expected
    assert classifier.classes_.tolist() == sorted(names)
    assert classifier.classes_[probabilities.argmax(1)].tolist() == expected
    assert_close(torch.tensor(probabilities).float(), classifier(new).softmax(1))
    assert classifier.score(new, expected) == 1 and classifier.score(new, [names[0]] * 12) == 1 / 3
    assert classifier.predict(new[:0]).shape == (0,)
    assert classifier.predict(new.double().numpy()).tolist() == expected


@each_backbone
def test_it_is_refinement_and_then_ridge_regression(build):
    backbone, (images, ranks), new = build().eval(), colours(3, noise=2), colours(4, noise=2)[0]
    logits = FewShotClassifier(backbone, steps=3).fit(images, ranks)(new)
    net = backbone if hasattr(backbone, "mate") else wrap_backbone(backbone, images)
    task = net.refine(net.embed_task(images, ranks), images, ranks, steps=3)
    support, query = (normalize(net(x, task=task).detach().double()) for x in (images, new))
    support, query = (normalize(x - support.mean(0)) for x in (support, query))
    expected = Ridge(0.3, fit_intercept=False).fit(support, np.eye(3)[ranks]).predict(query)
    expected = torch.tensor(expected).float()
    assert_close(logits / logits.norm(), expected / expected.norm(), atol=1e-4, rtol=1e-3)


@each_backbone
def test_the_backbone_and_the_classifier_never_change_each_other(build):
    backbone, (images, ranks) = build().train(), colours(3)
    before, state = copy.deepcopy(backbone.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        classifier = FewShotClassifier(backbone, steps=2).fit(images, ranks)
    logits = classifier(images)
    assert_close(classifier.train()(images[:1]), logits[:1])
    assert_close(classifier.fit(images, ranks.flip(0)).fit(images, ranks)(images), logits)
    assert_close((backbone.state_dict(), torch.get_rng_state()), (before, state), atol=0, rtol=0)
    assert all(m.training for m in backbone.modules())
    assert all(p.requires_grad and p.grad is None for p in backbone.parameters())
    for parameter in backbone.parameters():
        parameter.data.zero_()
    assert_close(classifier(images), logits)


@each_backbone
def test_it_saves_loads_and_exports(build, tmp_path):
    images, ranks = colours(3)
    fitted = FewShotClassifier(build(), steps=2).fit(images, ["abc"[r] for r in ranks])
    fitted.save(tmp_path / "model")
    torch.save(fitted.state_dict(), stream := io.BytesIO())
    other = FewShotClassifier(build(), steps=0).fit(images[:2], [5, 6])
    other.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    for twin in (FewShotClassifier(build()).load(tmp_path / "model"), other, copy.deepcopy(fitted)):
        assert torch.equal(twin(images), fitted(images))
        assert twin.classes_.tolist() == [*"abc"] and twin.held_out_ == fitted.held_out_
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(fitted, (images,), dynamic_shapes=shapes).module()
    assert_close(exported(images[:2]), fitted(images[:2]))


def test_a_file_that_does_not_fit_leaves_the_classifier_as_it_was(tmp_path):
    images, ranks = colours(2)
    FewShotClassifier(Net(), steps=0, select=lambda x: x).fit(images, ranks).save(tmp_path / "code")
    FewShotClassifier(Net(width=4), steps=0).fit(images, ranks).save(tmp_path / "narrow")
    wrap_backbone(Net(), images).save_adapter(tmp_path / "adapter")
    (tmp_path / "cut").write_bytes((tmp_path / "narrow").read_bytes()[:-40] + bytes(range(40)))
    classifier = FewShotClassifier(Net(), steps=0).fit(images, ranks)
    logits = classifier(images)
    causes = {"code": "select", "narrow": "not fit", "adapter": "not written by", "cut": "checksum"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            classifier.load(tmp_path / name)
        assert torch.equal(classifier(images), logits)


def test_the_held_out_estimate_is_at_chance_on_noise():
    """The head fits its own images perfectly, and a shared centre would put it far below chance."""
    backbone, images = backbone_with(nn.BatchNorm2d(6)), torch.randn(300, 3, 16, 16)
    classifier = FewShotClassifier(backbone, steps=2).fit(images, torch.arange(300) % 3)
    right, tried = classifier.held_out_
    assert tried == 300 and 75 < right < 125 and classifier.score(images, np.arange(300) % 3) == 1
    images, ranks = colours(3)
    assert FewShotClassifier(Net(), steps=0).fit(images[:5], ranks[:5]).held_out_ == (4, 4)
    assert FewShotClassifier(Net(), steps=0).fit(images[:3], ranks[:3]).held_out_ == (0, 0)


def test_a_large_class_keeps_its_own_images():
    classes, ranks = torch.randn(2, 64), torch.tensor([0] * 30 + [1] * 3)
    support, query = (classes[r] + 1.5 * torch.randn(len(r), 64) for r in (ranks, ranks.repeat(20)))
    classifier = FewShotClassifier(nn.LayerNorm(64), steps=0).fit(support, ranks)
    with_bias = classifier.score(query, ranks.repeat(20))
    classifier.head.bias.zero_()
    assert with_bias > classifier.score(query, ranks.repeat(20)) + 0.05


def test_other_kinds_of_label():
    fruit, images = enum.Enum("fruit", {"a": "apple", "b": "fig"}, type=str), colours(1)[0][:2]
    classifier = FewShotClassifier(Net(), steps=0)
    for labels in (
        list(fruit),
        [0.0, 1.0],
        [True, False],
        list(torch.arange(2)),
        list(np.arange(2)),
    ):
        assert classifier.fit(images, labels).predict(images).tolist() == labels
    for labels in ([1, "a"], ["a", float("nan")], ["a", None], [0, 0.5], [0, b"a"]):
        with pytest.raises(ValueError, match="Label 1 is"):
            classifier.fit(images, labels)


def test_scikit_learn_can_cross_validate_it():
    images, ranks = (part.numpy() for part in colours(4))
    search = GridSearchCV(FewShotClassifier(Net()), {"steps": [0, 1]}, cv=2).fit(images, ranks)
    assert search.best_score_ == 1 and search.best_estimator_.steps == 0


def test_a_second_fit_stays_where_the_classifier_was_moved():
    backbone, (images, ranks) = Net(), colours(2)
    classifier = FewShotClassifier(backbone, steps=0).fit(images, ranks).double().fit(images, ranks)
    assert classifier(images.double()).dtype == torch.float64
    assert backbone.gain.dtype == torch.float32


def test_mistakes_are_named():
    classifier, (images, ranks) = FewShotClassifier(Net(), steps=0), colours(2)
    assert not hasattr(classifier, "classes_")
    with pytest.raises(ValueError, match="not fitted"):
        classifier.predict(images)
    with pytest.raises(ValueError, match="labels have shape"):
        classifier.fit(images, ranks[:3])
    with pytest.raises(TypeError, match="stack them"):
        classifier.fit(["a.jpg", "b.jpg"], [0, 1])
    with pytest.raises(ValueError, match=r"image\[None\]"):
        classifier.fit(images, ranks).predict(images[0])
    for other in (images.byte(), images.movedim(1, -1)):
        with pytest.raises(ValueError, match="like the one that was fitted"):
            classifier.predict(other)
    with pytest.raises(ValueError, match="not finite"):
        classifier.predict(images * torch.nan)
    with pytest.raises(ValueError, match="wrapped already"):
        FewShotClassifier(trained(), select=0)
