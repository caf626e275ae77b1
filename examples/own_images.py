"""A classifier from a few photos of each class.

python examples/own_images.py PHOTOS NEW_PHOTOS [BACKBONE]    # each with a subfolder a class
"""

import sys

from mate_plugin import FewShotClassifier
from mate_plugin.reference import labelled_photos, load_backbone

backbone, preprocess = load_backbone(*sys.argv[3:])
files, labels = labelled_photos(sys.argv[1])
classifier = FewShotClassifier(backbone, progress=True).fit(preprocess.read(files), labels)

files, labels = labelled_photos(sys.argv[2])
print(f"Accuracy: {classifier.score(preprocess.read(files), labels):.1%}")
