"""A backbone, a refined task and a fitted head, as one module."""

from .classifier import FILE, FewShotClassifier

__all__ = ["FILE", "FewShotClassifier"]
