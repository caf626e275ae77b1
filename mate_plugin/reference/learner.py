"""A backbone, plain or wrapped, with its head and its loss."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import MATEModel, Task, wrap_backbone
from ..heads import Head
from .backbones import Conv4, ResNet12
from .episodes import Batch
from .preprocess import Preprocess
from .settings import HEADS, Settings, Variant

_FEATURE_LENGTH = 10.0


class Learner(nn.Module):
    """The unit that is trained, parallelised and saved. Calling it gives loss and accuracy."""

    def __init__(
        self, backbone: nn.Module, head: Head, normalize: bool, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.net, self.head = backbone, head
        self.normalize, self.label_smoothing = normalize, label_smoothing
        self.variant = Variant(None)
        self.classifier: nn.Linear | None = None

    def wrap(self, variant: Variant, example: Tensor, **options: Any) -> None:
        self.variant = variant
        if variant.wrap is not None:
            self.net = wrap_backbone(self.net, example, **options | variant.wrap)

    def add_classifier(self, example: Tensor, n_classes: int) -> None:
        """For training on whole classes."""
        with torch.no_grad():
            features = self.net.eval()(example)
        self.classifier = nn.Linear(features.shape[1], n_classes).to(example.device)

    @property
    def sees_the_task(self) -> bool:
        return isinstance(self.net, MATEModel) and not self.variant.blind

    def features(self, images: Tensor) -> Tensor:
        """What does not depend on the task: pass 1 with MATE, and the final features without."""
        if isinstance(self.net, MATEModel) and self.variant.blind:
            blank = images.new_zeros(self.net.mate.interface.feature_dim)
            return self.net(images, task=Task(blank))
        return self.net(images)

    def logits(self, query: Tensor, support: Tensor, support_labels: Tensor) -> Tensor:
        return self.head(self._scaled(query), self._scaled(support), support_labels)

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

    def forward(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """For a `Batch` of episodes, or with a classifier for images and their labels."""
        labels = batch[-1].flatten()
        penalty: Tensor | float = 0.0
        if self.classifier is not None:
            logits = self.classifier(self._scaled(self.net(batch[0])))
        else:
            logits, penalty = self.episode(Batch(*batch))
        logits = logits.flatten(0, -2).float()
        loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        return loss + penalty, (logits.argmax(1) == labels).float().mean()

    @torch.no_grad()
    def calibrate(self, batch: Batch) -> None:
        """Set the head's scale to the best for `batch`: a short stage has no time to learn it."""
        self.eval().head.train()
        logits = self.episode(batch)[0].flatten(0, 1)
        factors = 2 ** torch.arange(-8, 12.1, 0.25, device=logits.device)
        labels = batch.query_labels.flatten()
        # Smoothing keeps the best scale finite when every query is right.
        losses = [F.cross_entropy(f * logits, labels, label_smoothing=0.05) for f in factors]
        self.head.scale.mul_(factors[torch.stack(losses).argmin()])

    def _scaled(self, features: Tensor) -> Tensor:
        return (
            _FEATURE_LENGTH * F.normalize(features.float(), dim=-1) if self.normalize else features
        )


def plain_learner(settings: Settings, download: bool = False) -> tuple[Learner, Preprocess]:
    """A run's learner before any stage, and the preprocessing that its backbone expects."""
    size = settings.image_size or 32
    preprocess = Preprocess.for_size(size)
    backbone: nn.Module
    if settings.backbone.startswith("timm/"):
        import timm

        name = settings.backbone.removeprefix("timm/")
        if not timm.is_model(name):
            raise ValueError(f"timm has no model {name!r}. timm.list_models() lists them.")
        sized = (
            {"img_size": size} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
        )
        backbone = timm.create_model(name, settings.pretrained and download, num_classes=0, **sized)
        config = timm.data.resolve_model_data_config(backbone)
        mean, std = (tuple(255 * value for value in config[key]) for key in ("mean", "std"))
        preprocess = replace(preprocess, mean=mean, std=std)
    elif settings.backbone in ("conv4", "resnet12") and size >= 16:
        backbone = Conv4() if settings.backbone == "conv4" else ResNet12(2 if size <= 32 else 5)
    else:
        raise ValueError(
            "--backbone must be conv4 or resnet12, on images of 16 px or more, or timm/NAME; got "
            f"{settings.backbone!r} at {size} px."
        )
    backbone.to(memory_format=torch.channels_last)
    head, smoothing = HEADS[settings.head](), settings.label_smoothing or 0.0
    return Learner(backbone, head, settings.recipe == "fast", smoothing), preprocess


def wrap_for_final_stage(learner: Learner, settings: Settings) -> None:
    size = settings.image_size or 32
    example = torch.zeros(2, 3, size, size, device=learner.head.scale.device)
    preset = "paper" if settings.recipe == "paper" else "default"
    learner.wrap(settings.final, example, preset=preset, freeze_backbone=settings.freeze)
