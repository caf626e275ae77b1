"""FiLM after the norm layers of any backbone."""

import copy
import re
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._torch.autograd import is_functional
from .._torch.checkpointing import InputNeedsGradient, Relay, checkpoint_in_eval_mode
from .._torch.copies import BatchNorm, CopiedTree, layer_at, with_forward
from .._torch.precision import FullPrecision, at_least_float32
from ..presets import PresetName, preset_called
from .checks import refuse_unsupported, require_identity, require_norm, require_reached
from .dual import DualBatchNorm
from .generators import Generators
from .layer import can_absorb_film, norm_then_film
from .probe import Patterns, Run, find_sites, select
from .site import Site
from .values import FiLMValues, LayerValues


def _call(backbone: nn.Module, images: Tensor, *args: Any, **kwargs: Any) -> Any:
    return backbone(images, *args, **kwargs)


class FiLMInjector(FullPrecision):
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
        preset: PresetName = "default",
        run: Run = _call,
    ) -> None:
        super().__init__()
        self.preset, self.condition_dim = preset_called(preset), condition_dim
        refuse_unsupported(backbone)
        self.sites = select(backbone, find_sites(backbone, example_images, run), include, exclude)
        # Keys name the layer, in capitals: some hosts cut "module" or "encoder" out of them.
        self.keys = [
            f"{i}_{re.sub(r'[^A-Z0-9]', '_', s.path.upper())}" for i, s in enumerate(self.sites)
        ]
        layers = tuple((site.path, site.channels) for site in self.sites)
        self.generators = Generators(condition_dim, layers, self.preset)
        tensors = (*backbone.parameters(), *backbone.buffers(), example_images, torch.zeros(()))
        like = next(tensor for tensor in tensors if tensor.is_floating_point())
        self.generators.to(like.device, at_least_float32(like.dtype))
        self.norms = nn.ModuleDict()
        identity = self.generators.identity()
        require_identity(backbone, example_images, run, partial(self, condition=identity, run=run))
        for key, site in zip(self.keys, self.sites, strict=True):
            if dual_norms and isinstance(layer_at(backbone, site.path), BatchNorm):
                fresh = not self.preset.starts_as_identity
                self.norms[key] = DualBatchNorm.beside(backbone, site.path, fresh)
        self.train(backbone.training)

    def forward(
        self,
        backbone: nn.Module,
        images: Any,
        condition: Tensor | FiLMValues,
        *args: Any,
        run: Callable[..., Any] = _call,
        every_layer: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """`backbone(images, *args, **kwargs)` under a condition: (k,), or (N, k), one an image.

        `FiLMValues` for T tasks may take its place, and then go to T equal chunks of the images.
        `run` replaces the call, and `every_layer=False` lets it skip norms.
        """
        values = self._values(condition, images)
        call = partial(self._call, backbone, values, lambda net, x: run(net, x, *args, **kwargs))
        every_layer = not (args or kwargs) if every_layer is None else every_layer
        try:
            return call(images, every_layer)
        except InputNeedsGradient:
            return call(images.detach().requires_grad_().clone(), every_layer)

    def specialize(self, backbone: nn.Module, condition: Tensor | FiLMValues) -> nn.Module:
        """A deep copy of `backbone`, in eval mode, with one (k,) condition in its norms."""
        for site in self.sites:
            norm = layer_at(backbone, site.path)
            if not can_absorb_film(site, norm) or hasattr(norm, "weight_mask"):
                raise ValueError(
                    f"The task cannot be folded into {site.path!r}: {type(norm).__name__} does "
                    "more than scale and shift by a weight and bias of its own. Make any pruning "
                    f"permanent, or wrap with exclude=[{site.path!r}]. An activation may move into "
                    "a child named `act`, after one named `drop`."
                )
        attributes = (value for module in backbone.modules() for value in vars(module).values())
        # deepcopy refuses tensors that are in a graph, as a pruned layer's weight is.
        computed = {id(v): v.detach().clone() for v in attributes if getattr(v, "grad_fn", None)}
        plain = copy.deepcopy(backbone, computed).eval()
        with torch.no_grad():
            films = self._values(condition, [None]).by_layer()
            for key, site, film in zip(self.keys, self.sites, films, strict=True):
                _absorb(layer_at(plain, site.path), self._dual(key), site, film)
        return plain

    def output_sizes(self, backbone: nn.Module) -> list[Tensor]:
        """About how large each channel of each norm's output is: the size of its weight."""
        sizes = []
        for key, site in zip(self.keys, self.sites, strict=True):
            norm, dual = layer_at(backbone, site.path), self._dual(key)
            weight = getattr(dual.difference.added_to(norm) if dual else norm, "weight", None)
            size = self.generators.anchor.new_ones(()) if weight is None else weight.detach().abs()
            per_channel = size.numel() == site.channels
            sizes.append(size.flatten() if per_channel else size.mean().expand(site.channels))
        return sizes

    def is_trained(self) -> Tensor:
        """Whether any condition can change the backbone's output."""
        tracked = [b for name, b in self.norms.named_buffers() if name.endswith(".tracked")]
        tensors = (*self.generators.last_layers(), *self.norms.parameters(), *tracked)
        return torch.stack([tensor.any() for tensor in tensors]).any()

    def reset_parameters(self) -> None:
        """Start again as the identity: no FiLM, and second norms that equal the first."""
        self.generators.reset(to_identity=True)
        for dual in self.norms.values():
            dual.difference.reset(dual.first)  # type: ignore[union-attr, operator]

    def _values(self, condition: Tensor | FiLMValues, images: Any) -> FiLMValues:
        if isinstance(condition, FiLMValues):
            condition.require_layers(self.generators.layers)
            if len(condition.tensor) > 1 and len(images) % len(condition.tensor):
                raise ValueError(
                    f"{len(images)} images are not {len(condition.tensor)} equal tasks."
                )
            return condition
        if condition.shape not in ((self.condition_dim,), (len(images), self.condition_dim)):
            raise ValueError(
                f"The condition must have shape ({self.condition_dim},), or ({len(images)}, "
                f"{self.condition_dim}) with a row for each image; got {tuple(condition.shape)}."
            )
        return self.generators(torch.atleast_2d(condition))

    def _dual(self, key: str) -> DualBatchNorm | None:
        return cast(DualBatchNorm, self.norms[key]) if key in self.norms else None

    def _call(
        self, backbone: nn.Module, values: FiLMValues, run: Run, images: Any, every_layer: bool
    ) -> Any:
        """`run` on a copy of the backbone in which each norm is followed by FiLM."""
        relay = Relay(values.by_layer(), [site.path for site in self.sites], backbone, images)
        norms = [require_norm(backbone, site) for site in self.sites]
        count = images.shape[0] if isinstance(images, Tensor) else 1
        differs: Tensor | bool = True
        if self.norms and any(norm.training for norm in norms) and not is_functional():
            differs = torch.cat(
                [values.tensor.flatten(), *map(torch.flatten, self.norms.parameters())]
            ).any()

        def conditioned(position: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            site, dual = self.sites[position], self._dual(self.keys[position])
            film = partial(norm_then_film, site, LayerValues(*relay.take(position)), count)
            if dual is None:
                return film(norms[position], x, *args, **kwargs)
            how = {"first": norms[position], "film": film, "differs": differs}
            return dual(x, *args, conditioned=True, **how, **kwargs)

        layers = {}
        for position, site in enumerate(self.sites):
            layer = with_forward(norms[position], partial(conditioned, position))
            layers.update(dict.fromkeys(site.paths, layer))
        tree = CopiedTree(backbone, layers)
        checkpoint_in_eval_mode(tree)
        output = run(tree.root, images)
        tree.write_back()
        for site, taken in zip(self.sites, relay.taken, strict=True):
            if not taken:  # in training, stochastic depth may skip it
                require_reached(backbone, site, may_skip=backbone.training or not every_layer)
        return relay.anchored(output)


def _absorb(norm: Any, dual: DualBatchNorm | None, site: Site, film: LayerValues) -> None:
    """Change `norm` in place into its second, with FiLM."""
    second = norm if dual is None else dual.difference.added_to(norm)
    old = norm.state_dict(keep_vars=True)
    new = {key: attrgetter(key)(second) for key in old}
    for key, value in (new | {k: v[0] for k, v in film.fold(second, site).items()}).items():
        like = old[key] if key in old else nn.Parameter(value)
        value = value.to(like.dtype, copy=True)  # a new tensor, since norms may share theirs
        value = nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value
        path, _, name = key.rpartition(".")
        setattr(norm.get_submodule(path), name, value)
    for flag in {"affine", "elementwise_affine"} & vars(norm).keys():
        setattr(norm, flag, True)
