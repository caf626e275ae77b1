"""FiLM (Perez et al., AAAI 2018) after the norm layers of any backbone."""

import copy
import re
from functools import partial
from types import FunctionType
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..dual import HOOKS, DualBatchNorm
from ..eager import run_eagerly
from ..trees import tensors_in
from .generators import Generators
from .layer import ConditionedNorm
from .probe import Run, find_sites, leaving_no_trace
from .selection import Patterns, refuse_unsupported, select
from .site import Site
from .specialize import copy_with, folded_norm
from .supply import Film, InputNeedsGradient, Supply
from .view import View, layer_at

Preset = Literal["default", "paper"]


_NOT_THE_SAME = (
    "With identity FiLM the backbone does not compute what it did. A conditioned call runs on "
    "copies of the modules above the norms, so they miss what a hook or a closure assigns to the "
    "originals. Store such values in a dict or a list, or return them."
)


def call_forward(backbone: nn.Module, images: Tensor) -> Any:
    return backbone(images)


class FiLMInjector(nn.Module):
    """Condition a backbone on any vector: x·(1 + a) + b after each norm, with a in [−1, 1].

    The injector owns the generators of a and b, and never changes the backbone, which you pass to
    each call. It starts as the exact identity, and learns best from vectors of about unit length.

    Args:
        backbone: Any module with norm layers.
        example_images: One small batch, used to find the norms that run.
        condition_dim: The length of the conditioning vector.
        include: Norms to condition: paths, globs or classes. A path also matches what is under it.
            The default is every BatchNorm, or every norm if there is no BatchNorm.
        exclude: Norms to leave alone, in the same form.
        dual_norms: Give each BatchNorm a second one, for conditioned calls.
        preset: `"paper"` makes the generators wide and random, and the second norms fresh.
        run: `run(backbone, images)`, if `backbone(images)` is not the way to call it.

    Raises:
        ValueError: No norm runs, a pattern matches nothing, or a part is compiled or wrapped.
        RuntimeError: The backbone reaches a norm in a way that conditioning cannot follow.

    Examples:
        >>> backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        >>> images = torch.randn(4, 3, 8, 8)
        >>> film = FiLMInjector(backbone, images, condition_dim=5)
        >>> film(backbone, images, torch.randn(5)).shape
        torch.Size([4, 8, 6, 6])
    """

    def __init__(
        self,
        backbone: nn.Module,
        example_images: Tensor,
        condition_dim: int,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        dual_norms: bool = False,
        preset: Preset = "default",
        run: Run = call_forward,
    ) -> None:
        super().__init__()
        if preset not in get_args(Preset):
            raise ValueError(f"preset must be one of {get_args(Preset)}, got {preset!r}.")
        refuse_unsupported(backbone)
        self.sites = select(backbone, find_sites(backbone, example_images, run), include, exclude)
        self.condition_dim, self.paper = condition_dim, preset == "paper"
        # Keys name the layer, in capitals: some hosts cut "module" or "encoder" out of them.
        self.keys = [
            f"{i}_{re.sub(r'[^A-Z0-9]', '_', s.path.upper())}" for i, s in enumerate(self.sites)
        ]
        with torch.random.fork_rng([]):
            channels = [site.channels for site in self.sites]
            self.generators = Generators(condition_dim, channels, self.paper)
        like = floating_like(backbone, example_images)
        self.generators.to(like).train(backbone.training)
        self.norms = nn.ModuleDict()
        self.training = self.norms.training = backbone.training
        for key, site in zip(self.keys, self.sites, strict=True):
            if dual_norms and isinstance(layer_at(backbone, site.path), _BatchNorm):
                self.norms[key] = DualBatchNorm.beside(backbone, site.path)
        self._check_identity(backbone, example_images[[0, -1]], like, run)
        # What the second norms were copied as, for as long as they are untrained.
        self._untrained: list[Tensor] | None = None if self.paper else self._second_state()
        for dual in self._duals() if self.paper else ():
            cast(_BatchNorm, dual.second).reset_parameters()

    def forward(
        self, backbone: nn.Module, images: Tensor, condition: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """`backbone(images, *args, **kwargs)` under a condition: (k,), or (N, k), one an image."""
        if condition.shape not in ((self.condition_dim,), (len(images), self.condition_dim)):
            raise ValueError(
                f"The condition must have shape ({self.condition_dim},), or ({len(images)}, "
                f"{self.condition_dim}) with a row for each image; got {tuple(condition.shape)}."
            )
        self.follow_backbone()
        films = self.generators(torch.atleast_2d(condition))
        return self.run(backbone, images, films, lambda net, x: net(x, *args, **kwargs))

    def run(
        self,
        backbone: nn.Module,
        images: Tensor,
        films: list[Film],
        call: Run,
        every_layer: bool = True,
    ) -> Any:
        """`call(conditioned backbone, images)`, for equal chunks of the images.

        `films` come from `generators`, and have a row for each chunk.
        `every_layer=False` is for calls that may rightly skip some norms.
        """
        stem = next(backbone.parameters(), images)
        in_graph = images.requires_grad or stem.requires_grad or not images.is_floating_point()
        try:
            return self._run(backbone, images, films, call, every_layer, in_graph)
        except InputNeedsGradient:
            images = images.detach().requires_grad_().clone()
            return self._run(backbone, images, films, call, every_layer, True)

    def specialize(self, backbone: nn.Module, condition: Tensor) -> nn.Module:
        """A deep copy of `backbone` with one (k,) condition folded into its norms."""
        with torch.no_grad():
            norms = {}
            films = self.generators(condition[None])
            for key, site, (scale, shift) in zip(self.keys, self.sites, films, strict=True):
                first = layer_at(backbone, site.path)
                norm = copy.deepcopy(self._second(key, first))
                norm.train(self._is_training(first, norm))
                vars(norm).update({name: copy.copy(vars(first)[name]) for name in HOOKS})
                norms[first] = folded_norm(site, norm, scale[0], shift[0])
        return copy_with(backbone, norms)

    def reset(self) -> None:
        """Go back to the identity: no FiLM, and second norms that equal the first."""
        self.generators.reset_to_identity()
        for dual in self._duals():
            dual._seed()
        self._untrained = self._second_state()

    def follow_backbone(self) -> None:
        """Until training starts, copy the first norms again whenever they have changed.

        Hosts load weights behind the wrapper's back: into their own reference to the backbone, or
        merged into the wrapped model's own `state_dict`.
        """
        if self.norms and self._untrained is not None and not self.__dict__.get("_is_replica"):
            run_eagerly(self._follow, self._untrained)

    def _follow(self, untrained: list[Tensor]) -> None:
        firsts = [t for dual in self._duals() for t in dual.first.state_dict().values()]
        if not self.generators.is_identity() or not _equal(self._second_state(), untrained):
            self._untrained = None
        elif not _equal(firsts, untrained):
            self.reset()

    def _duals(self) -> list[DualBatchNorm]:
        return cast(list[DualBatchNorm], list(self.norms.values()))

    def _second_state(self) -> list[Tensor]:
        return [t.clone() for dual in self._duals() for t in dual.second.state_dict().values()]

    def _check_identity(self, backbone: nn.Module, images: Tensor, like: Tensor, run: Run) -> None:
        films = [(like.new_ones(1, s.channels), like.new_zeros(1, s.channels)) for s in self.sites]
        with leaving_no_trace(backbone):
            expected = tensors_in(run(backbone, images))
        with leaving_no_trace(backbone), leaving_no_trace(self):
            try:
                found = tensors_in(self._run(backbone, images, films, run, True, True))
            except (AttributeError, TypeError) as error:
                raise RuntimeError(_NOT_THE_SAME) from error
        if not _equal(found, expected, tolerance=0.05):
            raise RuntimeError(_NOT_THE_SAME)

    def _is_training(self, first: nn.Module, second: nn.Module) -> bool:
        """A second norm follows its first, which is what hosts freeze. A fresh one cannot."""
        return second.training if self.paper else first.training

    def _second(self, key: str, first: nn.Module) -> nn.Module:
        return cast(DualBatchNorm, self.norms[key]).second if key in self.norms else first

    def _run(
        self,
        backbone: nn.Module,
        images: Tensor,
        films: list[Film],
        call: Run,
        every_layer: bool,
        input_in_graph: bool,
    ) -> Any:
        supply = Supply(films, [site.path for site in self.sites], input_in_graph)
        layers: dict[str, nn.Module] = {}
        for position, (key, site) in enumerate(zip(self.keys, self.sites, strict=True)):
            first = layer_at(backbone, site.path)
            norm = self._second(key, first)
            training = self._is_training(first, norm)
            film = partial(supply.take, position)
            layer = ConditionedNorm(site, first, norm, film, len(images), training)
            for path in site.paths:
                layers[path] = layer
        view = View(backbone, layers)
        output = call(view.root, images)
        view.write_back()
        for site, taken in zip(self.sites, supply.taken, strict=True):
            may_skip = backbone.training or not every_layer  # as stochastic depth does
            if not taken and (not may_skip or _may_be_bypassed(backbone, site)):
                raise RuntimeError(
                    f"The conditioned call never reached {site.path!r}, which the backbone runs. "
                    "It is called through a closure, a compiled block or another object that holds "
                    "the unconditioned layer. Call it as a child module, or wrap with "
                    f"exclude=[{site.path!r}]."
                )
        return supply.anchored(output)


def floating_like(backbone: nn.Module, images: Tensor) -> Tensor:
    """A tensor with the dtype and device that additions to `backbone` should have."""
    tensors = (*backbone.parameters(), *backbone.buffers(), images, images.new_zeros(()).float())
    return next(tensor for tensor in tensors if tensor.is_floating_point())


def _equal(found: list[Tensor], expected: list[Tensor], tolerance: float = 0.0) -> bool:
    return len(found) == len(expected) and not any(
        a.shape != b.shape or (a.double() - b.to(a).double()).norm() > tolerance * a.double().norm()
        for a, b in zip(found, expected, strict=True)
    )


def _may_be_bypassed(backbone: nn.Module, site: Site) -> bool:
    """Does a module above the norm hold a closure, which a view cannot point at its copies?"""
    names = site.path.split(".")
    above = (layer_at(backbone, ".".join(names[:depth])) for depth in range(len(names)))
    return any(
        isinstance(value, FunctionType) and (name == "forward" or "<locals>" in value.__qualname__)
        for module in above
        for name, value in vars(module).items()
    )
