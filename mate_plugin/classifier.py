"""A backbone, a refined task and a fitted head, as one module."""

import copy
import json
import math
from collections.abc import Callable
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._torch.precision import at_least_float32
from ._torch.probing import leaving_no_trace
from .augment import Augment
from .files import TensorFile
from .film import FiLMValues
from .heads import FittedHead, R2D2Head
from .model import MATEModel
from .refine import CHUNK_SIZE
from .support import Labels, require_finite
from .task import Task
from .wrap import wrap_backbone

FILE = TensorFile("mate_plugin.classifier", "FewShotClassifier.save", version=1)
Images = Tensor | np.ndarray
_RIDGE, _MOST_FOLDS = 0.3, 10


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
    centre: Tensor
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
        images = _like(self.backbone, _as_tensor(images))
        with torch.inference_mode(False), leaving_no_trace(self.backbone):
            net = self._wrapped(images[:2].clone(), self.options)
            classes = net.mate.embedder.classes(labels, images.shape[:1])
            extra, ranks = net.mate.options.example_kwargs or {}, torch.tensor(classes.ranks[0])
            before = self._in_chunks(lambda x: net.select_features(x, task=None, **extra), images)
            how = {k: getattr(self, k) for k in ("steps", "augment", "chunk_size", "progress")}
            task = net.refine(net.embed_features(before, classes), images, classes, **how, **extra)
            features = _TaskFeatures(net, task)
            after = self._in_chunks(features, images)
            options, in_code = net.mate.options.as_data()
            about = {
                "classes": classes.names[0],
                "held_out": _held_out(before, ranks),
                "image": [list(images.shape[1:]), str(images.dtype).removeprefix("torch.")],
                "options": options,
                "in_code": sorted({*in_code} - {"attention"}),
            }
            return self._become(features, after, ranks, about)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (n, classes), whose softmax is `predict_proba`."""
        self._about()
        return self.head(_centred(self.features(images), self.centre))

    def predict_proba(self, images: Images) -> np.ndarray:
        """Probabilities (n, classes), in the order of `classes_`."""
        images, shape = _as_tensor(images), self._about()["image"][0]
        if images.ndim != len(shape) + 1:
            raise ValueError(
                f"Pass a batch like the one that was fitted, {('n', *shape)}; got "
                f"{tuple(images.shape)}. For one image, pass image[None]."
            )
        if not len(images):
            return np.zeros((0, len(self.classes_)))
        logits = self._in_chunks(lambda x: self(_like(self.features, x)), images)
        require_finite(logits[None], "features")
        return logits.cpu().double().softmax(1).numpy()

    def predict(self, images: Images) -> np.ndarray:
        """The most probable label of each image."""
        columns = self.predict_proba(images).argmax(1)
        return self.classes_[columns]

    def score(self, images: Images, labels: Labels) -> float:
        """The share of right predictions."""
        answers = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        return float(np.mean(self.predict(images) == answers.reshape(len(images))))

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

    def _about(self) -> dict[str, Any]:
        if "fitted" not in vars(self):
            raise NotFittedError("This classifier is not fitted yet. Call fit or load first.")
        return vars(self)["fitted"]

    def _wrapped(self, example: Tensor, options: dict[str, Any]) -> MATEModel:
        if isinstance(self.backbone, MATEModel):
            return self.backbone
        return wrap_backbone(self.backbone, example, **options)

    @torch.no_grad()
    def _in_chunks(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return torch.cat([function(chunk) for chunk in images.split(self.chunk_size)])

    def _become(self, features: nn.Module, support: Tensor, ranks: Tensor, about: dict) -> Self:
        text = json.dumps(about)
        centre, head = _fitted_head(support, ranks)
        head.scale.fill_(_sharpness(len(about["classes"]), *about["held_out"]))
        self.features, self.head, vars(self)["fitted"] = features, head, json.loads(text)
        self.register_buffer("centre", centre)
        self.register_buffer("about", torch.tensor(list(text.encode()), dtype=torch.uint8))
        return self


class NotFittedError(ValueError, AttributeError):
    """Of the same kinds as scikit-learn's."""


class _TaskFeatures(nn.Module):
    """A copy of the backbone for one task: with the task in its norms, where they can absorb it."""

    embedding: Tensor
    film: Tensor

    def __init__(self, net: MATEModel, task: Task) -> None:
        super().__init__()
        self.interface, self.extra = net.mate.interface, net.mate.options.example_kwargs or {}
        try:
            self.model = net.specialize(task)
        except ValueError:
            assert task.film is not None
            self.model, self.layers = copy.deepcopy(net), task.film.layers
            self.register_buffer("embedding", task.embedding)
            self.register_buffer("film", task.film.tensor)
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(self.model, MATEModel):
            return self.interface.features((), self.extra, self.model, images)
        task = Task(self.embedding, None, FiLMValues(self.film, self.layers))
        return self.model.select_features(images, task=task, **self.extra)


def _before_loading(self: FewShotClassifier, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Take the shape of the stored classifier, unless its weights do not fit the backbone."""
    if f"{prefix}about" not in state:
        return
    about = json.loads(bytes(state[f"{prefix}about"].tolist()))
    shape, dtype = about["image"]
    example = _like(self.backbone, torch.zeros(2, *shape, dtype=getattr(torch, dtype)))
    missing = [name for name in about["in_code"] if name not in self.options]
    if missing and not isinstance(self.backbone, MATEModel):
        raise ValueError(f"A file cannot hold code. Pass {missing} as when it was fitted.")
    with torch.inference_mode(False), leaving_no_trace(self.backbone):
        net = self._wrapped(example, about["options"] | self.options | {"freeze_backbone": False})
        assert net.mate.film is not None
        blank = torch.zeros_like(state[f"{prefix}centre"]).to(example.device)
        features = _TaskFeatures(net, Task(blank, None, net.mate.film.generators.identity()))
        start, ranks = f"{prefix}features.", torch.arange(len(about["classes"]))
        features.load_state_dict(
            {k.removeprefix(start): v for k, v in state.items() if k.startswith(start)}
        )
        self._become(features, blank.expand(len(ranks), -1), ranks, about)


def _centred(features: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(F.normalize(features.to(centre.dtype)) - centre)


def _fitted_head(support: Tensor, ranks: Tensor) -> tuple[Tensor, FittedHead]:
    centre = F.normalize(support.to(at_least_float32(support.dtype))).mean(0)
    return centre, R2D2Head(_RIDGE).fit(_centred(support, centre), ranks)


def _held_out(features: Tensor, ranks: Tensor) -> tuple[int, int]:
    """Cross-validation in which every fold leaves each class an image."""
    folds = torch.full_like(ranks, -1)
    for rows in ranks.argsort(stable=True).split(ranks.bincount().tolist()):
        if len(rows) > 1:
            folds[rows] = torch.arange(len(rows)) * min(len(rows), _MOST_FOLDS) // len(rows)
    right = 0
    for fold in range(int(folds.max()) + 1):
        centre, head = _fitted_head(features[folds != fold], ranks[folds != fold])
        found = head(_centred(features[folds == fold], centre)).argmax(1).cpu()
        right += int((found == ranks[folds == fold]).sum())
    return right, int((folds >= 0).sum())


def _sharpness(classes: int, right: int, tried: int) -> float:
    """What makes the head's scores logits. The constants were fitted on domains for choosing."""
    return (2 + 3 * math.log(classes)) * (0.65 + 0.6 * (right + 1) / (tried + 2))


def _as_tensor(images: Images) -> Tensor:
    if not isinstance(images, Tensor | np.ndarray):
        raise TypeError(
            f"The images must be one tensor or array, got {type(images).__name__}. Preprocess "
            "them as the backbone expects, and stack them."
        )
    return images.detach() if isinstance(images, Tensor) else torch.from_numpy(images.copy())


def _like(model: nn.Module, images: Tensor) -> Tensor:
    """On the model's device, and in its precision if they are floats."""
    tensors = chain(model.parameters(), model.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), images)
    return images.to(weight if images.is_floating_point() else weight.device)
