"""The table behind `MATEModel.summary`."""

from torch import nn

from .adapter import Adapter


def summarize(adapter: Adapter, backbone: nn.Module) -> str:
    rows = [("layer", "class", "channels", "second norm")]
    if (film := adapter.film) is not None:
        for key, site in zip(film.keys, film.sites, strict=True):
            kind = type(backbone.get_submodule(site.path)).__name__
            rows.append((site.path, kind, str(site.channels), "yes" if key in film.norms else "no"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    added, own = (sum(p.numel() for p in part.parameters()) for part in (adapter, backbone))
    frozen = "frozen " if adapter.options["freeze_backbone"] else ""
    lines.append(
        f"{len(rows) - 1} layers conditioned on {adapter.interface.feature_dim:,} features. "
        f"Adapter: {added:,} parameters, {added / max(own, 1):.1%} of the {frozen}backbone's."
    )
    return "\n".join(lines)
