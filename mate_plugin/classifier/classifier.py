"""The classifier, with scikit-learn's methods."""

import copy
import json
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.probing import leaving_no_trace
from ..augment import Augment
from ..files import TensorFile
from ..model import MATEModel
from ..refine import CHUNK_SIZE
from ..support import Labels, require_finite
from ..task import Task
from ..wrap import wrap_backbone
from .features import TaskFeatures
from .inputs import Images, a_weight, as_tensor, plain_labels, suited_to
from .readout import Readout, cross_validated

FILE = TensorFile("mate_plugin.classifier", "FewShotClassifier.save", version=1)
_FOR_REFINE = ("steps", "augment", "chunk_size", "progress")


class FewShotClassifier(nn.Module):
    """A classifier from a pretrained backbone and a few labelled images of each class.

    `fit` refines the backbone for these classes, and fits ridge regression to its features. The
    result is a module from images to logits, with its own copy of the weights, always in eval mode.
    Your backbone is not changed. Images are tensors or arrays, preprocessed for the backbone.

    Args:
        backbone: A plain module with norm layers, or a wrapped one with a trained adapter.
        steps: See `MATEModel.refine`. With 0, only the head is fitted.
        augment: See `MATEModel.refine`.
        chunk_size: The most images that go through the backbone at once.
        progress: Count the steps on stderr.
        **options: For `wrap_backbone`, such as `select`, if the backbone is plain.

    Attributes:
        classes_: The labels in sorted order, one for each column of the logits.
        held_out_: Right answers, and images tried, when images were held out of the head in turn.
            It uses the features from before refinement, which has seen every image. A class of
            one image is never tried.

    Examples:
        >>> backbone = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8))
        >>> classifier = FewShotClassifier(backbone).fit(torch.eye(2), ["cat", "dog"])
        >>> classifier.predict(torch.tensor([[0.1, 0.9]])).tolist()
        ['dog']
    """

    backbone: nn.Module
    about: Tensor  # JSON, as bytes, so that a state_dict is the whole classifier

    def __init__(
        self,
        backbone: nn.Module,
        *,
        steps: int | None = None,
        augment: Augment = "auto",
        chunk_size: int = CHUNK_SIZE,
        progress: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if options and isinstance(backbone, MATEModel):
            raise ValueError(f"The backbone is wrapped already, so it cannot take {list(options)}.")
        self.steps, self.augment, self.chunk_size = steps, augment, chunk_size
        self.progress, self.options = progress, options
        self.features = backbone  # until it is fitted, so that `to` moves it
        vars(self)["backbone"] = backbone
        self.register_load_state_dict_pre_hook(_before_loading)

    def fit(self, images: Images, labels: Labels) -> Self:
        """Learn from images (n, …) and their integer or string labels (n,), and forget all before.

        Raises:
            ValueError: The labels do not match the images, or there is only one class.
        """
        labels, backbone = plain_labels(labels), self._backbone()
        classes, columns = np.unique(labels, return_inverse=True)
        images, ranks = suited_to(backbone, as_tensor(images)), torch.from_numpy(columns)
        with torch.inference_mode(False), leaving_no_trace(backbone):
            net = _wrapped(backbone, images[:2].clone(), self.options)
            net.mate.embedder.classes(ranks, images.shape[:1])
            extra = net.mate.options.example_kwargs or {}
            before = self._in_chunks(lambda x: net.select_features(x, task=None, **extra), images)
            how = {name: getattr(self, name) for name in _FOR_REFINE}
            task = net.refine(net.embed_features(before, ranks), images, ranks, **how, **extra)
            features, held_out = TaskFeatures(net, task), cross_validated(before, ranks)
            options, in_code = net.mate.options.as_data()
            about = {
                "classes": classes.tolist(),
                "held_out": held_out,
                "image": [list(images.shape[1:]), str(images.dtype).removeprefix("torch.")],
                "options": options,
                "in_code": [name for name in in_code if name != "attention"],
            }
            head = Readout(self._in_chunks(features, images), ranks, held_out)
            return self._become(features, head, about)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (n, classes), whose softmax is `predict_proba`."""
        self._about()
        return self.head(self.features(images))

    def predict_proba(self, images: Images) -> np.ndarray:
        """Probabilities (n, classes), in the order of `classes_`."""
        images, (shape, dtype) = as_tensor(images), self._about()["image"]
        is_other = images.ndim != len(shape) + 1 or (
            len(shape) == 3 and images.shape[1] != shape[0]
        )
        if is_other or images.is_floating_point() != ("float" in dtype):
            raise ValueError(
                f"Pass a batch like the one that was fitted, {dtype} {('n', *shape)}; got "
                f"{images.dtype} {tuple(images.shape)}. For one image, pass image[None]."
            )
        if not len(images):
            return np.zeros((0, len(self.classes_)))
        logits = self._in_chunks(lambda x: self(suited_to(self.features, x)), images)
        require_finite(logits[None], "features")
        return logits.cpu().double().softmax(1).numpy()

    def predict(self, images: Images) -> np.ndarray:
        """The most probable label of each image."""
        columns = self.predict_proba(images).argmax(1)
        return self.classes_[columns]

    def score(self, images: Images, labels: Labels) -> float:
        """The share of right predictions."""
        pairs = zip(self.predict(images).tolist(), plain_labels(labels), strict=True)
        return float(np.mean([found == answer for found, answer in pairs]))

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self._about()["classes"])

    @property
    def held_out_(self) -> tuple[int, int]:
        return tuple(self._about()["held_out"])

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted classifier, weights included, as safetensors."""
        self._about()
        FILE.write(Path(path), {}, self.state_dict())

    def load(self, path: str | PathLike[str]) -> Self:
        """Become the classifier in a file from `save`. It runs no code from the file.

        The backbone must have the architecture of the one that was fitted, with any weights.

        Raises:
            ValueError: The file is damaged, or the architecture differs.
        """
        try:
            self.load_state_dict(FILE.read(Path(path))[1])
        except RuntimeError as error:
            raise ValueError(f"{path} does not fit this backbone. {str(error)[:600]}") from None
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("backbone", *_FOR_REFINE)} | self.options

    def set_params(self, **params: Any) -> Self:
        self.__init__(**self.get_params() | params)  # type: ignore[misc]
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "about")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags())

    def _about(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This classifier is not fitted yet. Call fit or load first.")
        return self._fitted

    def _backbone(self) -> nn.Module:
        """Where the classifier is, which may have moved since the last fit."""
        here, there = a_weight(self.features), a_weight(self.backbone)
        has_moved = (here.device, here.dtype) != (there.device, there.dtype)
        return copy.deepcopy(self.backbone).to(here) if has_moved else self.backbone

    @torch.no_grad()
    def _in_chunks(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return torch.cat([function(chunk) for chunk in images.split(self.chunk_size)])

    def _become(self, features: nn.Module, head: Readout, about: dict[str, Any]) -> Self:
        text = json.dumps(about).encode()
        self.features, self.head, self._fitted = features, head, about
        self.register_buffer("about", torch.tensor(list(text), dtype=torch.uint8))
        return self


class NotFittedError(ValueError, AttributeError):
    """Of the same kinds as scikit-learn's."""


def _wrapped(backbone: Any, example: Tensor, options: dict[str, Any]) -> MATEModel:
    net = (
        backbone if isinstance(backbone, MATEModel) else wrap_backbone(backbone, example, **options)
    )
    if net.mate.film is None:
        raise ValueError('The classifier needs a backbone with norm layers, and fusion="film".')
    return net


def _before_loading(self: FewShotClassifier, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Take the shape of the stored classifier, unless its weights do not fit the backbone."""
    if f"{prefix}about" not in state:
        return
    about, backbone = json.loads(bytes(state[f"{prefix}about"].tolist())), self._backbone()
    shape, dtype = about["image"]
    example = suited_to(backbone, torch.zeros(2, *shape, dtype=getattr(torch, dtype)))
    missing = [name for name in about["in_code"] if name not in self.options]
    if missing and not isinstance(backbone, MATEModel):
        raise ValueError(f"A file cannot hold code. Pass {missing} as when it was fitted.")
    with torch.inference_mode(False), leaving_no_trace(backbone):
        net = _wrapped(
            backbone, example, about["options"] | self.options | {"freeze_backbone": False}
        )
        assert net.mate.film is not None
        identity = net.mate.film.generators.identity()
        blank = identity.tensor.new_zeros(net.mate.interface.feature_dim)
        features, start = TaskFeatures(net, Task(blank, None, identity)), f"{prefix}features."
        features.load_state_dict(
            {k.removeprefix(start): v for k, v in state.items() if k.startswith(start)}
        )
        ranks = torch.arange(len(about["classes"]))
        self._become(features, Readout(blank.expand(len(ranks), -1), ranks), about)
