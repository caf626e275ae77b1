"""The accuracy table of docs/photos.md: 10 classes of 5 photos, from folders of classes.

python -m benchmarks.photos FOLDER ... --out runs/photos

Each episode is saved as it ends. Run it again to resume, or once for each core.
"""

import argparse
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from mate_plugin import FewShotClassifier
from mate_plugin.reference import interval
from mate_plugin.reference.memory import keep_freed_memory
from mate_plugin.reference.photos.fit import backbone_to_fit
from mate_plugin.reference.trained import DEFAULT_BACKBONE

from .measure import DEVICE, kept, row, table
from .refinement import classes_in, features_of

WAY, SHOT, QUERIES, BINS = 10, 5, 12, 10


default_backbone = cache(partial(backbone_to_fit, DEFAULT_BACKBONE, None, DEVICE))


def episode(folder, number):
    backbone, preprocess, _ = default_backbone()
    classes, rng = classes_in(folder), np.random.default_rng([number, *folder.name.encode()])
    chosen = rng.choice(len(classes), WAY, replace=False)
    files = np.stack([rng.choice(classes[c], SHOT + QUERIES, replace=False) for c in chosen], 1)
    images, labels = preprocess.read(files.ravel()).to(DEVICE), np.arange(files.size) % WAY
    n, features = WAY * SHOT, features_of(backbone, images).cpu().numpy()
    ours = FewShotClassifier(backbone).fit(images[:n], labels[:n])
    theirs = LogisticRegression(max_iter=1000).fit(features[:n], labels[:n])
    found = {"estimate": np.divide(*ours.held_out_)}
    for name, p in (
        ("ours", ours.predict_proba(images[n:])),
        ("theirs", theirs.predict_proba(features[n:])),
    ):
        found[name] = [(p.argmax(1) == labels[n:]).tolist(), p.max(1).tolist()]
    return found


def calibration_error(hits, confidences):
    """The mean gap between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(BINS * confidences, BINS - 1).astype(int).ravel()
    return np.abs(np.bincount(bins, (confidences - hits).ravel())).sum() / hits.size


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, help="each with a subfolder a class")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--episodes", type=int, default=2, help="in each domain")
    options, results = parser.parse_args(), defaultdict(list)
    keep_freed_memory()
    jobs = {
        options.out / f"{folder.name}.{number}.json": partial(episode, folder, number)
        for number in range(options.episodes)
        for folder in options.folders
    }
    for path, found in kept(jobs).items():
        results[path.stem.rpartition(".")[0]].append(found)
    columns = "logistic regression", "ours", "difference", "estimate", "calibration error", "theirs"
    table("Percent", "domain", *columns)
    for name, episodes in (results | {"all": [e for d in results.values() for e in d]}).items():
        ours, theirs = (
            np.array([e[k] for e in episodes]).swapaxes(0, 1) for k in ("ours", "theirs")
        )
        gain = "{:+.1f} ± {:.1f}".format(*interval(100 * (ours[0] - theirs[0]).mean(1)))
        rest = (
            np.mean([e["estimate"] for e in episodes]),
            calibration_error(*ours),
            calibration_error(*theirs),
        )
        row(
            name,
            f"{100 * theirs[0].mean():.1f}",
            f"{100 * ours[0].mean():.1f}",
            gain,
            *(f"{100 * x:.1f}" for x in rest),
        )


if __name__ == "__main__":
    main()
