"""How a second norm differs from its first."""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch.copies import BatchNorm, copy_of, own_tensor
from .._torch.precision import at_least_float32
from .families import is_from_a_library, require_values


class Difference(nn.Module):
    """An offset for each of a norm's parameters, and other statistics, which count once `tracked`.

    The statistics are stored times `tracked`, so that an average of two models is right as well.
    A `fresh` second norm owes nothing to the first: its offsets are from zero.
    """

    tracked: Tensor

    def __init__(self, norm: nn.Module, fresh: bool, path: str) -> None:
        super().__init__()
        self.fresh, self.path = fresh, path
        self.is_cumulative = getattr(norm, "momentum", None) is None
        # Pruning keeps `weight` as `weight_orig` and `weight_mask`.
        parameters = {k.removesuffix("_orig"): p for k, p in norm.named_parameters(recurse=False)}
        stored = {key for key in norm.state_dict() if not key.endswith("_mask")}
        statistics = {k: b for k, b in norm.named_buffers(recurse=False) if k in stored}
        self.offsets, self.statistics = tuple(parameters), tuple(statistics)
        for name, value in parameters.items():
            self.register_parameter(
                f"{name}_offset", nn.Parameter(_wide(value), value.requires_grad)
            )
        for name, statistic in statistics.items():
            self.register_buffer(name, _wide(statistic))
        if statistics:  # a float, so that it survives an average of the weights
            self.register_buffer("tracked", getattr(self, self.statistics[0]).new_zeros(()) + 0.0)
        for name, child in norm.named_children():
            if child.state_dict():
                self.add_module(name, Difference(child, fresh, f"{path}.{name}"))
        self.reset(norm, as_new=fresh)

    def added_to(self, first: Any) -> nn.Module:
        """The second norm: a throw-away copy of `first`, with other tensors."""
        training = self.training if self.fresh else first.training
        if training and not self.is_cumulative and getattr(first, "momentum", 0) is None:
            raise RuntimeError(
                f"{self.path!r} has lost its momentum, as under update_bn, which cannot restart "
                "its second norm. Refresh both by running episodes in training mode, under no_grad."
            )
        changes: dict[str, Any] = {name: self._offset(first, name) for name in self.offsets}
        untracked = 1 - self.tracked if self.statistics else 0
        for name in self.statistics:
            theirs, ours = self._tensor(first, name), getattr(self, name)
            if ours.is_floating_point():
                changes[name] = _like(first, theirs, ours.addcmul(theirs, untracked))
            else:
                changes[name] = torch.where(ours > 0, ours, theirs)
        for name, child in self.named_children():
            changes[name] = child.added_to(getattr(first, name))  # type: ignore[operator]
        return copy_of(first, training=training, **changes)

    def keep_statistics(self, second: Any, differs: Tensor | bool) -> None:
        """After a call. They go on following the first's until the second's input `differs`."""
        if second.training and self.statistics:
            with torch.no_grad():
                counts = self.tracked.add_(differs) > 0
                self.tracked.copy_(counts)
                for name in self.statistics:
                    getattr(self, name).copy_(getattr(second, name) * counts)
        for name, child in self.named_children():
            child.keep_statistics(getattr(second, name), differs)  # type: ignore[operator]

    @torch.no_grad()
    def reset(self, first: Any, as_new: bool = False) -> None:
        """Make the second norm equal the first, or a new BatchNorm."""
        for name in (*self.offsets, *self.statistics):
            ours = getattr(self, f"{name}_offset" if name in self.offsets else name)
            if as_new and name in _NEW:
                ours.fill_(_NEW[name])
            else:
                ours.copy_(getattr(first, name) if self.fresh else 0)
        if self.statistics:
            self.tracked.fill_(self.fresh)
        for name, child in self.named_children():
            child.reset(getattr(first, name), as_new)  # type: ignore[operator]

    def fill_in(self, state: dict[str, Tensor], prefix: str, first: dict[str, Tensor]) -> None:
        """Complete a checkpoint that is plain, or has format 1's whole second norm."""
        if any(key.startswith(f"{prefix}difference.") for key in state):
            return
        is_format_1 = any(key.startswith(f"{prefix}second.") for key in state)
        is_trained = self.fresh or any(offset.any() for offset in self.parameters())
        for key, value in self.state_dict(keep_vars=True).items():
            name = key.removesuffix("_offset")
            if key.rpartition(".")[2] == "tracked":
                value = torch.ones_like(value) if is_format_1 else value
            elif (old := state.pop(f"{prefix}second.{name}", None)) is not None:
                is_offset = name != key and not self.fresh
                value = old.to(value) - (first[name].to(value) if is_offset else 0)
            elif is_format_1 and not key.endswith("num_batches_tracked"):
                continue
            state[f"{prefix}difference.{key}"] = (
                value if is_format_1 or is_trained else torch.zeros_like(value)
            )

    def _offset(self, first: nn.Module, name: str) -> Tensor:
        offset, mask = getattr(self, f"{name}_offset"), own_tensor(first, f"{name}_mask")
        theirs = self._tensor(first, name if mask is None else f"{name}_orig")
        result = offset if self.fresh else theirs + offset
        result = _like(first, theirs, result if mask is None else result * mask)
        if not is_from_a_library(first):
            result = result.view_as(result)
            for key, fast in vars(theirs).items():  # MAML codebases keep fast weights there
                setattr(result, key, fast + offset if isinstance(fast, Tensor) else fast)
        return result

    def _tensor(self, first: nn.Module, name: str) -> Tensor:
        tensor = own_tensor(first, name)
        if tensor is None and name == "num_batches_tracked":  # a frozen BatchNorm has none
            return getattr(self, name)
        if tensor is None:
            raise RuntimeError(
                f"{self.path!r} is now a {type(first).__name__} with no {name} of its own, so its "
                "second norm cannot follow it. Make such changes before wrapping or on the result "
                f"of specialize, or wrap with exclude=[{self.path!r}]."
            )
        require_values(tensor, repr(self.path))
        return tensor


_NEW = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


def _wide(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, dtype=at_least_float32(tensor.dtype))


def _like(first: nn.Module, theirs: Tensor, ours: Tensor) -> Tensor:
    """torch's BatchNorm takes float32 tensors with any input. Other code may need its own dtype."""
    is_torchs = isinstance(first, BatchNorm)
    if ours.dtype == theirs.dtype or (is_torchs and is_from_a_library(first)):
        return ours
    return ours.to(theirs.dtype)
