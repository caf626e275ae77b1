"""Which of a backbone's norms get FiLM."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..overlay import Overlay
from .site import Site

Pattern = str | type
Patterns = Pattern | Sequence[Pattern] | None


def refuse_unsupported(backbone: nn.Module) -> None:
    """Report, all together, the parts that a task could not reach."""
    if not isinstance(backbone, nn.Module):
        raise TypeError(f"The backbone must be an nn.Module, got {type(backbone).__name__}.")
    problems = []
    for path, module in backbone.named_modules():
        where = repr(path) if path else "The backbone"
        if isinstance(module, Overlay):
            problems.append(
                f"{where} is already wrapped ({type(module).__name__}). Pass the plain module; "
                "unwrap() returns it."
            )
        elif "_orig_mod" in module._modules:
            problems.append(f"{where} is compiled. Wrap first, then compile the wrapped model.")
        elif isinstance(module, nn.parallel.DistributedDataParallel) or (
            isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        ):
            problems.append(f"{where} is data-parallel. Wrap its .module, and parallelise that.")
        elif hasattr(module, "_c") and hasattr(module, "original_name") and not problems:
            problems.append(f"{where} is TorchScript. Wrap the Python module that it came from.")
    if problems:
        raise ValueError("\n".join(problems))


def select(
    backbone: nn.Module, sites: list[Site], include: Patterns, exclude: Patterns
) -> list[Site]:
    """By default the BatchNorms, or every norm if there is no BatchNorm."""
    if not sites:
        raise ValueError(
            f"No norm layer ran in {type(backbone).__name__}, so there is nowhere to put FiLM. "
            'Add norm layers, or wrap with fusion="concat", which needs none.'
        )
    if include is None:
        batch_norms = [s for s in sites if isinstance(backbone.get_submodule(s.path), _BatchNorm)]
        chosen = batch_norms or sites
    else:
        chosen = _matching(backbone, sites, include, "include")
    excluded = [] if exclude is None else _matching(backbone, sites, exclude, "exclude")
    chosen = [site for site in chosen if site not in excluded]
    if not chosen:
        raise ValueError(f"include={include!r} and exclude={exclude!r} leave no norm layer.")
    return chosen


def _matching(backbone: nn.Module, sites: list[Site], patterns: Patterns, name: str) -> list[Site]:
    matched: set[Site] = set()
    for pattern in [patterns] if isinstance(patterns, Pattern) else patterns or ():
        found = {site for site in sites if _matches(backbone, site, pattern)}
        if not found:
            shown = ", ".join(site.path for site in sites[:12]) + ", …" * (len(sites) > 12)
            raise ValueError(f"{name}={pattern!r} matches none of the norms that run: {shown}.")
        matched |= found
    return [site for site in sites if site in matched]


def _matches(backbone: nn.Module, site: Site, pattern: Pattern) -> bool:
    if isinstance(pattern, type):
        return isinstance(backbone.get_submodule(site.path), pattern)
    return any(fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}.*") for p in site.paths)
