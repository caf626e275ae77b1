"""What a run is: the user's choices, and the stages that a recipe makes of them."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._torch.precision import has_fast_bfloat16
from ..heads import Head, MetaOptNetHead, ProtoNetHead, R2D2Head
from . import zoo
from .data.load import LARGEST_KEPT_SIZE

HEADS: dict[str, type[Head]] = {
    "metaoptnet": MetaOptNetHead,
    "protonet": ProtoNetHead,
    "r2d2": R2D2Head,
}
RECIPES = ("fast", "paper")
PRECISIONS = ("float32", "bfloat16", "float16")
RESNET12_OPTIONS = ("pooled", "third_block")


@dataclass(frozen=True)
class Variant:
    """What the final stage trains."""

    meaning: str = ""
    wrap: dict[str, Any] | None = field(default_factory=dict)  # None: the backbone stays plain
    from_baseline: bool = True
    frozen: bool = False
    penalty: bool = False
    blind: bool = False  # every task gets the same embedding
    first_pass_learns: bool = True


_MEAN, _SVM = {"attention": "uniform"}, {"attention": "svm"}
VARIANTS = {
    "mate": Variant("a baseline, then MATE"),
    "baseline": Variant("the baseline alone, with no final stage", None),
    "plain": Variant("control: train for as long, without MATE", None),
    "blind": Variant("control: the same adapter, but it never sees the task", blind=True),
    "mean": Variant("control: the support set's plain mean in place of the SVM", _MEAN),
    "cat-kme": Variant(
        "paper's table 3: append the plain mean to the features, from scratch",
        _MEAN | {"fusion": "concat"},
        from_baseline=False,
    ),
    "film-kme": Variant(
        "paper's table 3: FiLM on the plain mean, from scratch", _MEAN, from_baseline=False
    ),
    "film-svm": Variant("paper's table 3: MATE from scratch", _SVM, from_baseline=False),
    "film-svm-load": Variant("paper's table 3: MATE from the baseline", _SVM),
    "film-svm-load-fix": Variant("paper's table 3: the same, backbone frozen", _SVM, frozen=True),
    "film-svm-load-reg": Variant(
        "paper's table 3: the same, with the FiLM penalty", _SVM, penalty=True
    ),
}


@dataclass(frozen=True)
class StagePlan:
    name: str  # "baseline" or "final"
    steps: int
    rate: float
    batch: int  # episodes in a step, or images if `whole_classes`
    optimizer: str = "sgd"
    schedule: str = "cosine"
    whole_classes: bool = False
    validations: int = 5
    val_episodes: int = 300
    adapter_rate: float | None = None  # None: the same as the backbone's
    rotations: bool = False  # each quarter turn of a whole class is a class of its own

    @property
    def trains_a_classifier(self) -> bool:
        return self.whole_classes and self.steps > 0


@dataclass(frozen=True)
class Settings:
    """The options of `mate-plugin train`. `resolved` fills in those left as None."""

    data: tuple[str, ...] = ("cifar-fs",)
    backbone: str = "resnet12"
    blueprint: dict[str, Any] | None = None  # of one from the hub or a folder, which may go away
    head: str = "metaoptnet"
    recipe: str = "fast"
    variant: str = "mate"
    pretrained: bool = False
    freeze: bool = False
    init: str | None = None
    image_size: int | None = None
    enlarge_in_batches: bool = False  # keep small images at their own size until they are drawn
    way: int = 5
    shot: int | None = None
    query: int = 6
    label_smoothing: float | None = None
    episodes: int | None = None
    steps: int | None = None
    baseline_steps: int | None = None
    lr: float | None = None
    adapter_lr: float | None = None
    pooled: bool | None = None  # None: as in the run that it starts from
    third_block: bool | None = None  # likewise
    centred: bool | None = None  # likewise
    rotations: bool = False
    teacher: str | None = None
    val_episodes: int | None = None
    val_shot: int = 5
    val_query: int = 15
    accumulate: int = 1
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", tuple(self.data))
        if not 0 <= (self.label_smoothing or 0) < 1:
            raise ValueError(f"--label-smoothing must be below 1, got {self.label_smoothing}.")
        if self.freeze and self.variant == "plain":
            raise ValueError("--freeze leaves --variant plain nothing to train. Use blind.")
        if (self.freeze or self.init or self.pretrained) and not VARIANTS[
            self.variant
        ].from_baseline:
            raise ValueError(
                f"--variant {self.variant} trains from scratch: no --init, --pretrained or "
                "--freeze."
            )
        given = self.init or self.pretrained
        if (
            given
            and self.variant == "baseline"
            and not self.baseline_steps
            and (self.steps or self.lr)
        ):
            raise ValueError("A given baseline is only scored. To train it, pass --baseline-steps.")
        for option in RESNET12_OPTIONS:
            if getattr(self, option) is not None and self.backbone != "resnet12":
                flag = option.replace("_", "-")
                raise ValueError(f"--{flag} is an option of resnet12, and not of {self.backbone}.")
        for option in ("rotations", "teacher"):
            if getattr(self, option) and not self.stages()[0].trains_a_classifier:
                raise ValueError(
                    f"--{option} needs a run that trains a baseline with the fast recipe."
                )
        if self.centred and not self.stages()[0].whole_classes:
            raise ValueError("--centred needs a run that has a baseline, with the fast recipe.")
        if self.adapter_lr and self.final.wrap is None:
            raise ValueError(f"--adapter-lr: --variant {self.variant} has no adapter.")
        if self.pretrained and self.backbone in zoo.OURS:
            raise ValueError(f"--pretrained: {self.backbone} has no such weights. Use --init.")

    def resolved(self, image_size: int) -> "Settings":
        like_miniimagenet = self.recipe == "paper" and image_size > 32
        # MetaOptNet spreads its 0.1 over the wrong classes, and torch over all of them.
        smoothing = 0.1 * self.way / (self.way - 1) if like_miniimagenet else 0.0
        return replace(
            self,
            image_size=image_size,
            enlarge_in_batches=image_size > LARGEST_KEPT_SIZE,
            shot=self.shot or (15 if like_miniimagenet else 5),
            label_smoothing=smoothing if self.label_smoothing is None else self.label_smoothing,
        )

    @classmethod
    def for_device(cls, device: torch.device, **options: Any) -> "Settings":
        """With bfloat16 as the default where the device has it and accuracy is shown to hold."""
        settings = cls(**options)
        only_adapter = settings.pretrained and settings.frozen and not settings.baseline_steps
        shown_on_a_cpu = settings.backbone == "conv4" or only_adapter
        shown = settings.backbone == "resnet12" or (shown_on_a_cpu and device.type == "cpu")
        is_open = settings.recipe == "fast" and "precision" not in options
        if shown and is_open and has_fast_bfloat16(device):
            return replace(settings, precision="bfloat16")
        return settings

    @property
    def size(self) -> int:
        return self.image_size or 32

    def described(self) -> zoo.Blueprint:
        return zoo.Blueprint(**self.blueprint) if self.blueprint else zoo.describe(self.backbone)

    @property
    def frozen(self) -> bool:
        return self.freeze or VARIANTS[self.variant].frozen

    @property
    def final(self) -> Variant:
        variant = VARIANTS[self.variant]
        if self.recipe == "fast":
            return replace(variant, first_pass_learns=not variant.from_baseline)
        return replace(variant, penalty=True) if self.variant in ("mate", "mean") else variant

    def stages(self) -> list[StagePlan]:
        baseline, final = (_paper if self.recipe == "paper" else _fast)(self)
        steps = 0 if self.pretrained or self.init else self.steps or baseline.steps
        baseline = replace(baseline, steps=self.baseline_steps or steps, rotations=self.rotations)
        final = replace(final, steps=self.steps or final.steps, adapter_rate=self.adapter_lr)
        stages = [baseline] * self.final.from_baseline + [final] * (self.variant != "baseline")
        stages[-1] = replace(stages[-1], rate=self.lr or stages[-1].rate)
        return [self._shortened(stage) for stage in stages]

    def _shortened(self, stage: StagePlan) -> StagePlan:
        """A short stage validates less, or validation would take most of its time."""
        validations = min(stage.validations, max(1, stage.steps // 100))
        episodes = self.val_episodes or min(stage.val_episodes, max(10, 2 * (self.steps or 10**6)))
        return replace(stage, validations=validations, val_episodes=episodes)


def _paper(settings: Settings) -> tuple[StagePlan, StagePlan]:
    baseline = StagePlan(
        "baseline",
        steps=30_000,
        rate=0.1,
        batch=settings.episodes or 8,
        schedule="paper",
        validations=30,
        val_episodes=2000,
    )
    rate = 0.01 if settings.final.from_baseline else baseline.rate
    return baseline, replace(baseline, name="final", rate=rate)


def _fast(settings: Settings) -> tuple[StagePlan, StagePlan]:
    steps = 6000 if settings.backbone == "conv4" else 18_000
    baseline = StagePlan("baseline", steps, rate=0.05, batch=128, whole_classes=True)
    # A trained backbone loses validation accuracy at a higher rate: Conv-4 at 1e-3, and ResNet-12
    # already at 2e-4. Conv-4 also does if only the adapter's rate is ten times higher.
    length, rate = (200, 3e-5) if settings.backbone == "resnet12" else (600, 2e-4)
    if settings.frozen:
        length, rate = 400, 2e-3
    if not settings.final.from_baseline:
        length, rate = 600 + steps // 2, 1e-3  # about as many images as both stages draw
    return baseline, StagePlan("final", length, rate, settings.episodes or 4, optimizer="adamw")
