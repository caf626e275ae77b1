"""Few-shot classifiers: `head(query, support, support_labels)` gives logits."""

from .base import FittedHead, Head
from .metaoptnet import MetaOptNetHead
from .protonet import ProtoNetHead
from .r2d2 import R2D2Head

__all__ = ["FittedHead", "Head", "MetaOptNetHead", "ProtoNetHead", "R2D2Head"]
