"""From a folder of photos to a classifier: the `fit`, `predict` and `export` commands."""

from .export import export
from .fit import fit, labelled_photos
from .model import load_classifier
from .predict import predict

__all__ = ["export", "fit", "labelled_photos", "load_classifier", "predict"]
