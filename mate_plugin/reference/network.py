"""A backbone, plain or wrapped, with its head and its loss."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import MATEModel, Task, wrap_backbone
from ..heads import Head
from . import zoo
from .backbones import ResNet12
from .data import Batch, Preprocess
from .settings import HEADS, Settings, Variant

_FEATURE_LENGTH = 10.0
_TEMPERATURE = 4.0


class BackboneWithHead(nn.Module):
    """The unit that is trained, parallelised and saved. Calling it gives loss and accuracy."""

    centre: Tensor | None  # the mean of the training images' unit features, with `--centred`

    def __init__(
        self, backbone: nn.Module, head: Head, normalize: bool, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.net, self.head = backbone, head
        self.normalize, self.label_smoothing = normalize, label_smoothing
        self.variant = Variant(wrap=None)
        self.classifier: nn.Linear | None = None
        self.register_buffer("centre", None)

    def wrap(self, variant: Variant, example: Tensor, **options: Any) -> None:
        self.variant = variant
        if variant.wrap is not None:
            self.net = wrap_backbone(self.net, example, **options | variant.wrap)

    def add_classifier(self, example: Tensor, n_classes: int) -> None:
        """For training on whole classes."""
        with torch.no_grad():
            self.net.eval()
            features = self._for_the_classifier(example)
        self.classifier = nn.Linear(features.shape[1], n_classes).to(example.device)

    def unadapted(self) -> Self:
        """With an adapter that changes nothing. The paper's starts at random."""
        if not isinstance(self.net, MATEModel):
            return self
        twin = copy.deepcopy(self)
        cast(MATEModel, twin.net).reset_adapter()
        return twin

    def wrapped(self, example: Tensor) -> MATEModel:
        """In eval mode. What ignores the task gets a fresh adapter, which changes nothing."""
        net = self.eval().net
        if isinstance(net, MATEModel) and self.variant.blind:
            net = net.specialize(_blank(net, example))
        return net if isinstance(net, MATEModel) else wrap_backbone(net, example)

    @property
    def sees_the_task(self) -> bool:
        return isinstance(self.net, MATEModel) and not self.variant.blind

    def features(self, images: Tensor) -> Tensor:
        """What does not depend on the task: pass 1 with MATE, and the final features without."""
        if isinstance(self.net, MATEModel) and self.variant.blind:
            return self.net(images, task=_blank(self.net, images))
        return self.net(images, task=None) if isinstance(self.net, MATEModel) else self.net(images)

    def logits(self, query: Tensor, support: Tensor, support_labels: Tensor) -> Tensor:
        query, support = (self._scaled(self._centred(part)) for part in (query, support))
        return self.head(query, support, support_labels)

    def episode(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The queries' logits, and the FiLM penalty."""
        support, labels, query, _ = batch
        penalty: Tensor | float = 0.0
        if self.sees_the_task:
            net = cast(MATEModel, self.net)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.variant.first_pass_learns):
                task = net.embed_task(support, labels)
            support, query = net(support, task=task), net(query, task=task)
            penalty = net.film_penalty(task) if self.variant.penalty else 0.0
        else:
            support, query = (
                self.features(images.flatten(0, 1)).unflatten(0, images.shape[:2])
                for images in (support, query)
            )
        return self.logits(query, support, labels), penalty

    def classify(self, images: Tensor) -> Tensor:
        return cast(nn.Linear, self.classifier)(self._scaled(self._for_the_classifier(images)))

    def forward(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """For a `Batch` of episodes, or with a classifier for images and their labels.

        A teacher's logits may come between those two.
        """
        labels = batch[-1].flatten()
        penalty: Tensor | float = 0.0
        if self.classifier is not None:
            logits = self.classify(batch[0])
        else:
            logits, penalty = self.episode(Batch(*batch))
        logits = logits.flatten(0, -2).float()
        loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        if self.classifier is not None and len(batch) == 3:
            loss = (loss + _divergence(logits, batch[1].float())) / 2
        return loss + penalty, (logits.argmax(1) == labels).float().mean()

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Set the head's scale to the best for these: a short stage has no time to learn it."""
        self.eval().head.train()
        pairs = [(self.episode(batch)[0], batch.query_labels) for batch in batches]
        logits, labels = (torch.cat(parts).flatten(0, 1) for parts in zip(*pairs, strict=True))
        factors = 2 ** torch.arange(-8, 12.1, 0.25, device=logits.device)
        # Smoothing keeps the best scale finite when every query is right.
        losses = [F.cross_entropy(f * logits, labels, label_smoothing=0.05) for f in factors]
        self.head.scale.mul_(factors[torch.stack(losses).argmin()])

    def _for_the_classifier(self, images: Tensor) -> Tensor:
        """`--third-block` is for the head alone, so the baseline trains as it does without."""
        if isinstance(self.net, ResNet12):
            return self.net(images, last_block_only=True)
        return self.net(images)

    def _centred(self, features: Tensor) -> Tensor:
        if self.centre is None:
            return features
        return F.normalize(features.float(), dim=-1) - self.centre

    def _scaled(self, features: Tensor) -> Tensor:
        return (
            _FEATURE_LENGTH * F.normalize(features.float(), dim=-1) if self.normalize else features
        )


def _divergence(logits: Tensor, teachers: Tensor) -> Tensor:
    """Between the softened predictions, scaled so that the gradient keeps its size."""
    ours, theirs = ((part / _TEMPERATURE).log_softmax(1) for part in (logits, teachers))
    return _TEMPERATURE**2 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


def _blank(net: MATEModel, like: Tensor) -> Task:
    return Task(like.new_zeros(net.mate.interface.feature_dim))


def plain_network(settings: Settings, download: bool = False) -> BackboneWithHead:
    """A run's network before any stage."""
    backbone = zoo.build(
        settings.described(), settings.size, settings.backbone if download else None
    )
    backbone.train().to(memory_format=torch.channels_last)
    head, smoothing = HEADS[settings.head](), settings.label_smoothing or 0.0
    return BackboneWithHead(backbone, head, settings.recipe == "fast", smoothing)


def preprocess_for(settings: Settings, stored_size: int) -> Preprocess:
    """What the run's backbone expects, from images that are kept at `stored_size`."""
    padding = Preprocess.for_size(stored_size).padding
    return replace(settings.described().preprocess(settings.size), padding=padding)


def wrap_for_final_stage(network: BackboneWithHead, settings: Settings) -> None:
    size = settings.size
    example = torch.zeros(2, 3, size, size, device=network.head.scale.device)
    preset = "paper" if settings.recipe == "paper" else "default"
    network.wrap(settings.final, example, preset=preset, freeze_backbone=settings.frozen)
