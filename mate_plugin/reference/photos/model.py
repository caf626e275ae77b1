"""A model's folder. It holds one file, so that it is written whole or not at all."""

from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path

import torch

from ... import FewShotClassifier
from ...classifier import FILE
from .. import zoo
from ..data import Preprocess
from ..data.tree import entries

NAME = "classifier.safetensors"


@dataclass(frozen=True)
class PhotoModel:
    classifier: FewShotClassifier
    blueprint: zoo.Blueprint
    preprocess: Preprocess

    def save(self, folder: Path) -> None:
        require_free(folder)
        header = {"backbone": asdict(self.blueprint), "preprocess": asdict(self.preprocess)}
        FILE.write(folder / NAME, header, self.classifier.state_dict(), replace=False)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "PhotoModel":
        path = folder if folder.is_file() else folder / NAME
        if not path.exists():
            raise ValueError(f"{folder} is not a model from `mate-plugin fit`: it has no {NAME}.")
        header, state = FILE.read(path)
        if "backbone" not in header:
            raise ValueError(f"{path} does not name its backbone. Use FewShotClassifier.load.")
        blueprint, preprocess = (
            zoo.Blueprint(**header["backbone"]),
            Preprocess(**header["preprocess"]),
        )
        classifier = FewShotClassifier(zoo.build(blueprint, preprocess.size or 0))
        try:
            classifier.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(
                f"{path} does not fit its backbone as this version of {blueprint.library} builds "
                f"it. Install the version that fitted it. {str(error)[:400]}"
            ) from None
        return cls(classifier.to(device), blueprint, preprocess)


def load_classifier(
    folder: str | PathLike[str], device: torch.device | str = "cpu"
) -> tuple[FewShotClassifier, Preprocess]:
    """The classifier that `mate-plugin fit` wrote, and its preprocessing.

    Raises:
        ValueError: The folder holds no such model, or it is damaged.
    """
    model = PhotoModel.load(Path(folder), torch.device(device))
    return model.classifier, model.preprocess


def require_free(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and entries(folder)):
        raise ValueError(f"{folder} is not empty. Choose a new or empty --out.")
