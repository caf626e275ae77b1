"""The `mate-plugin` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .data.recognise import FORMS_HELP
from .demo import run_demo
from .evaluation.compare import Protocol, TrainedRun, compare
from .evaluation.plots import plot_run
from .memory import is_out_of_memory, keep_freed_memory
from .photos import export, fit, predict
from .settings import HEADS, PRECISIONS, RECIPES, VARIANTS
from .trained import DEFAULT_BACKBONE
from .training.run import train_run
from .training.world import pick_device

_EXTRAS = {
    "train": ("PIL", "pillow_heif", "imagecodecs", "tqdm", "matplotlib", "filelock"),
    "photos": ("PIL", "pillow_heif", "imagecodecs", "huggingface_hub", "transformers", "timm"),
    "timm": ("timm",),
    "onnx": ("onnx", "onnxscript"),
    "tensorboard": ("tensorboard",),
}
_FOR_PHOTOS = ("fit", "predict", "export")
_BACKBONES = "a timm or Hugging Face name, a folder that either saved, or a run"
_DATA_TO_TRAIN = (
    "data sets, in a form listed below; default: CIFAR-FS, downloaded to ~/.cache/mate_plugin"
)
_MEANINGS = "".join(f"\n  {name:<19}{variant.meaning}" for name, variant in VARIANTS.items())
_EPILOGS = dict.fromkeys(("evaluate", "compare", "plot"), FORMS_HELP)
_EPILOGS["train"] = f"{FORMS_HELP}\n\nVariants:{_MEANINGS}"


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    on_photos = options.pop("name") in _FOR_PHOTOS
    keep_freed_memory()
    try:
        options.pop("command")(options)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, OSError) as error:
        sys.exit(f"mate-plugin: {error}")
    except ModuleNotFoundError as error:
        extras = [extra for extra, modules in _EXTRAS.items() if error.name in modules]
        if not extras:
            raise
        extra = next((one for one in extras if (one == "photos") == on_photos), extras[0])
        sys.exit(f"mate-plugin: {error}. Install mate_plugin with its [{extra}] extra.")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        if on_photos:
            sys.exit("mate-plugin: out of memory. Fit with a smaller --image-size or --backbone.")
        sys.exit(
            "mate-plugin: out of memory. In training, split each step with --accumulate 2, 4, …, "
            "which --resume accepts too. Otherwise lower --image-size, --way, --shot or --query."
        )
    except KeyboardInterrupt:
        sys.exit(
            "mate-plugin: interrupted." + " `train --resume` continues a run." * (not on_photos)
        )


def _train(options: dict[str, Any]) -> None:
    how = {
        k: options.pop(k) for k in ("resume", "device", "save_every", "tensorboard") if k in options
    }
    train_run(options.pop("out"), options, **how)


def _evaluate(options: dict[str, Any]) -> None:
    device, runs = pick_device(options.pop("device", None)), options.pop("runs")
    models = [TrainedRun(name, device) for name in runs]
    for shot in options.pop("shot", (1, 5)):
        print(compare(models, Protocol(shot=shot, **options)), flush=True)


def _plot(options: dict[str, Any]) -> None:
    model = TrainedRun(options.pop("run"), pick_device(options.pop("device", None)))
    options = {"episodes": 300, "query": 1} | options
    print(*plot_run(model, Protocol(split="val", **options)), sep="\n")


def _at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mate-plugin", description="Few-shot learning with MATE.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[[dict[str, Any]], None], summary: str) -> Any:
        sub = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_EPILOGS.get(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
        )
        sub.set_defaults(command=function, name=name)
        if name not in ("demo", "export"):
            sub.add_argument("--device", help="default: cuda if there is one, else cpu")
        if name not in _FOR_PHOTOS:
            sub.add_argument("--seed", type=_at_least(0), help="default: 0")
        if name not in ("demo", *_FOR_PHOTOS):
            data = _DATA_TO_TRAIN if name == "train" else "data sets; default: the run's own"
            sub.add_argument("--data", nargs="+", action="extend", metavar="PATH", help=data)
            sub.add_argument("--way", type=_at_least(2), help="classes an episode; default: 5")
            sub.add_argument("--query", type=_at_least(1), help="default: 6 to train, 15 to score")
        return sub.add_argument

    add = command("fit", lambda options: fit(**options), "Make a classifier from a few photos.")
    add("photos", type=Path, metavar="PHOTOS", help="a folder with a subfolder for each class")
    add("--out", required=True, type=Path, metavar="MODEL", help="a new or empty folder")
    add("--backbone", help=f"{_BACKBONES}; default: {DEFAULT_BACKBONE}, which is downloaded")
    add("--image-size", type=_at_least(1), help="default: the backbone's own")
    add("--steps", type=_at_least(0), help="of refinement; default: 24, or more for many photos")

    add = command("predict", lambda options: predict(**options), "Label photos, as CSV on stdout.")
    add("model", type=Path, metavar="MODEL", help="the folder from fit")
    add("photos", nargs="+", type=Path, metavar="PHOTOS", help="files or folders")

    add = command("export", lambda options: export(**options), "Write a classifier as one file.")
    add("model", type=Path, metavar="MODEL", help="the folder from fit")
    add("out", type=Path, metavar="FILE", help="NAME.onnx or NAME.pt2")

    add = command(
        "demo", lambda options: run_demo(**options), "See MATE help, on synthetic images."
    )
    add("--picture", type=Path, help="default: mate-demo.svg")
    add("--steps", type=_at_least(1), help="training steps of each stage")

    _train_options(command("train", _train, "Train a baseline, and then its MATE stage."))

    models = "a run's folder, with any of :baseline, :refined and :other-task after it"
    for name, count, summary in (
        ("evaluate", 1, "Score a run on seeded episodes."),
        ("compare", "+", "Score runs on the same episodes, each against the first."),
    ):
        add = command(name, _evaluate, summary)
        add("runs", nargs=count, metavar="RUN", help=models)
        add("--split", choices=("train", "val", "test"), help="default: test")
        add("--shot", nargs="+", type=_at_least(1), help="default: 1 5")
        add("--episodes", type=_at_least(2), help="default: 1000")

    add = command("plot", _plot, "Draw a run's curves, task embeddings and attention.")
    add("run", metavar="RUN")
    add("--shot", type=_at_least(1), help="default: 5")
    add("--episodes", type=_at_least(2), help="validation episodes; default: 300")
    return parser


def _train_options(add: Callable[..., Any]) -> None:
    count = _at_least(1)
    add("--out", required=True, metavar="DIR", help="the run's folder")
    add("--resume", action="store_true", help="continue the run in --out, if there is one")
    add("--backbone", help=f"resnet12 (default), conv4, {_BACKBONES}")
    add("--head", choices=HEADS, help="default: metaoptnet")
    add("--recipe", choices=RECIPES, help="default: fast")
    add("--variant", choices=VARIANTS, metavar="NAME", help="listed below; default: mate")
    add("--pretrained", action="store_true", help="take timm's weights as the baseline")
    add("--init", metavar="PATH", help="take the baseline from a run or a checkpoint")
    add("--freeze", action="store_true", help="train only the adapter in the final stage")
    add(
        "--image-size",
        type=count,
        help="default: a pretrained model's own, or else that of the first data set",
    )
    add("--shot", type=count, help="support images a class in training")
    add("--episodes", type=count, help="episodes a step")
    add("--steps", type=count, help="steps of each stage")
    add("--baseline-steps", type=count, help="steps of the baseline stage alone")
    add("--lr", type=_at_least(1e-12, float), help="learning rate of the last stage")
    add(
        "--adapter-lr",
        type=_at_least(1e-12, float),
        help="the adapter's own learning rate",
    )
    switch = argparse.BooleanOptionalAction
    add("--pooled", action=switch, help="average ResNet-12's features over the positions")
    add("--third-block", action=switch, help="the head also gets ResNet-12's third block")
    add("--centred", action=switch, help="the head gets features less their training mean")
    add("--rotations", action="store_true", help="in the baseline, each quarter turn is a class")
    add("--teacher", metavar="RUN", help="the baseline also imitates this finished one")
    add("--label-smoothing", type=_at_least(0, float), help="as torch's cross_entropy counts it")
    add("--val-episodes", type=_at_least(2))
    add("--val-shot", type=count, help="default: 5")
    add("--val-query", type=count, help="default: 15")
    add("--accumulate", type=count, help="split each step into this many parts, to save memory")
    add(
        "--precision",
        choices=PRECISIONS,
        help="default: bfloat16 where fast and safe, else float32",
    )
    add("--save-every", type=_at_least(0, float), metavar="SECONDS", help="default: 60")
    add("--tensorboard", action="store_true", help="also log to DIR/tensorboard")
