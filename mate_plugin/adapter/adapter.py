"""The embedder, and with FiLM fusion the conditioner and the injector."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._torch.precision import FullPrecision, run_eagerly
from ..embedding import Attention, MATEEmbedder
from ..film import FiLMInjector, FiLMValues
from ..film.families import require_values
from ..film.probe import Patterns
from ..presets import PresetName, preset_called
from ..support import Labels
from ..svm import Solver
from ..task import Task
from .conditioner import PENDING, Conditioner
from .interface import Interface, Select


@dataclass(frozen=True)
class Options:
    """As `wrap_backbone` describes them."""

    include: Patterns
    exclude: Patterns
    select: Select
    freeze_backbone: bool
    preset: PresetName
    fusion: Literal["film", "concat"]
    attention: Attention | Literal["auto"]
    C: float
    epsilon: float
    solver: Solver
    method: str
    example_kwargs: dict[str, Any] | None

    def as_data(self) -> tuple[dict[str, Any], list[str]]:
        """Those that JSON can hold, and the names of the others."""
        data = {name: value for name, value in vars(self).items() if _is_data(value)}
        return data, sorted(vars(self).keys() - data.keys())


class Adapter(FullPrecision):
    reads_relevance: Tensor  # whether the generators learned from attention="relevance"

    def __init__(self, backbone: nn.Module, example: Tensor, options: Options) -> None:
        super().__init__()
        if options.fusion not in ("film", "concat"):
            raise ValueError(f'fusion must be "film" or "concat", got {options.fusion!r}.')
        self.options = options
        usual = preset_called(options.preset).attention if options.fusion == "film" else "svm"
        attention = usual if options.attention == "auto" else options.attention
        svm: dict[str, Any] = {"C": options.C, "epsilon": options.epsilon, "solver": options.solver}
        self.embedder, self.papers_embedder = MATEEmbedder(attention, **svm), MATEEmbedder(**svm)
        run = Interface.on_example(options.method, example, options.example_kwargs or {})
        self.interface = Interface.of(backbone, example, options.method, options.select, run)
        self.wrapped_weights = bit_sums(backbone)
        self.conditioner: Conditioner | None = None
        self.film: FiLMInjector | None = None
        if options.fusion == "film":
            with torch.random.fork_rng([]):
                self.conditioner = Conditioner(
                    self.interface.feature_dim, preset_called(options.preset)
                )
                self.film = FiLMInjector(
                    backbone,
                    example,
                    self.conditioner.width,
                    include=options.include,
                    exclude=options.exclude,
                    dual_norms=True,
                    preset=options.preset,
                    run=run,
                )
            self.conditioner.to(self.film.generators.anchor)
            marker = self.film.generators.anchor.new_full((), attention == "relevance")
            self.register_buffer("reads_relevance", marker)
        self.train(backbone.training)

    def embed(self, features: Tensor, labels: Labels) -> Tensor:
        """Generators that learned from the paper's embedding go on getting it."""
        may_be_older = self.film is not None and self.embedder.kind == "relevance"
        is_older = may_be_older and not run_eagerly(Tensor.item, self.reads_relevance)
        return (self.papers_embedder if is_older else self.embedder)(features, labels)

    def values(self, task: Task) -> FiLMValues:
        """What the generators make of a task's embedding, plus the values that it carries."""
        assert self.film is not None and self.conditioner is not None
        generators = self.film.generators
        require_values(generators.anchor, "The adapter")
        task = task.to(generators.anchor.device)
        values = generators(self.conditioner(self.checked(task.embedding), generators.anchor))
        values = values if task.film is None else values + task.film
        return values if task.index is None else values[task.index]

    def penalty(self, task: Task) -> Tensor:
        embedding = self.checked(task.embedding).detach()
        if self.film is None or self.conditioner is None:
            return embedding.new_zeros(())
        embedding = embedding.to(self.film.generators.anchor.device)
        return self.film.generators.penalty(self.conditioner(embedding), embedding)

    def checked(self, embedding: Tensor) -> Tensor:
        if embedding.ndim > 2 or embedding.shape[-1:] != (self.interface.feature_dim,):
            raise ValueError(
                f"The task's embedding has shape {tuple(embedding.shape)}, but this model was "
                f"wrapped for {self.interface.feature_dim} features. Use images of the example's "
                "size, or wrap with a select= that pools the features."
            )
        if not torch.compiler.is_compiling() and embedding.is_inference():
            embedding = embedding.clone()  # which a backward pass may then keep
        return torch.atleast_2d(embedding)

    def changes_the_answer(self) -> bool:
        return self.film is None or run_eagerly(lambda film: bool(film.is_trained()), self.film)

    def reset_parameters(self) -> None:
        for part in (self.conditioner, self.film):
            if part is not None:
                part.reset_parameters()
        if hasattr(self, "reads_relevance"):
            self.reads_relevance.fill_(self.embedder.kind == "relevance")

    def fill_in(self, state: dict[str, Any], prefix: str) -> None:
        """Complete a plain checkpoint with this adapter as it is. Refuse half of one."""
        own = self.state_dict(prefix=prefix, keep_vars=True)
        if not any(key.startswith(prefix) for key in state):
            state.update(own)
            return
        marker = f"{prefix}reads_relevance"
        optional = ("num_batches_tracked", marker, *(f"conditioner.{name}" for name in PENDING))
        needed = [key for key in own if not key.endswith(optional)]
        if _is_format_1(state, prefix):
            for key in [key for key in own if ".difference." in key or key == marker]:
                state.pop(key, None)  # a host may have laid it over our own state_dict
            old = (
                key.replace(".difference.", ".second.").removesuffix("_offset") for key in needed
            )
            needed = [key for key in old if not key.endswith(".tracked")]
            own = {key: value for key, value in own.items() if ".difference." not in key}
        if missing := [key for key in needed if key not in state]:
            raise RuntimeError(
                f"The checkpoint holds part of an adapter: {len(missing)} keys are missing, first "
                f"{missing[0]!r}. Wrap with the options it was trained with, and do not filter its "
                f"keys; or drop every key under {prefix!r} to load the backbone alone."
            )
        state.update({key: torch.zeros_like(own[key]) for key in own.keys() - state.keys()})

    def summary(self, backbone: nn.Module) -> str:
        rows = [("layer", "class", "channels", "second norm")]
        if (film := self.film) is not None:
            for key, site in zip(film.keys, film.sites, strict=True):
                kind, dual = type(backbone.get_submodule(site.path)).__name__, key in film.norms
                rows.append((site.path, kind, str(site.channels), "yes" if dual else "no"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        added, own = (sum(p.numel() for p in part.parameters()) for part in (self, backbone))
        frozen = "frozen " if self.options.freeze_backbone else ""
        lines.append(
            f"{len(rows) - 1} layers conditioned on {self.interface.feature_dim:,} features. "
            f"Adapter: {added:,} parameters, {added / max(own, 1):.1%} of the {frozen}backbone's."
        )
        return "\n".join(lines)


def _is_format_1(state: dict[str, Any], prefix: str) -> bool:
    """It has whole second norms. It counts its training steps, but notes no tasks."""
    if any(key.startswith(prefix) and ".second." in key for key in state):
        return True
    names = ("conditioner.count", "conditioner.last", "reads_relevance")
    count, last, marker = (state.get(prefix + name, torch.zeros(())) for name in names)
    return not count.is_meta and bool(count > 0 and last == 0 and marker > 0)


def bit_sums(backbone: nn.Module) -> dict[str, int]:
    """A number for each tensor that changes when any of its entries does."""
    return {
        key: int(value.reshape(-1).view(torch.int16).sum())
        for key, value in floating_state(backbone).items()
    }


def floating_state(backbone: nn.Module) -> dict[str, Tensor]:
    tensors = {k: v for k, v in backbone.state_dict().items() if isinstance(v, Tensor)}
    return {
        k: v for k, v in tensors.items() if not nn.parameter.is_lazy(v) and v.is_floating_point()
    }


def _is_data(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
