"""MATE under easyfsl's classifiers, which take the support set now and the queries later.

pip install easyfsl; python examples/with_easyfsl.py DATA [STEPS]
"""

import sys

import numpy as np
import torch
from easyfsl.methods import PrototypicalNetworks

from mate_plugin import wrap_backbone
from mate_plugin.reference import Conv4, Episodes, load_split

data, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
episodes, rng = Episodes(load_split(data, "train"), n_query=6), np.random.default_rng(0)

net = wrap_backbone(Conv4(), episodes.batch(rng, 1).support_images[0])  # MATE
classifier = PrototypicalNetworks(net)
optimizer = torch.optim.AdamW(classifier.parameters(), lr=1e-3)

for step in range(steps):
    support, labels, query, answers = (part[0] for part in episodes.batch(rng, 1, augment=True))
    classifier.backbone = net.conditioned(net.embed_task(support, labels))  # MATE
    classifier.process_support_set(support, labels)
    loss = torch.nn.functional.cross_entropy(classifier(query), answers)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")

classifier.eval()
support, labels, query, answers = (x[0] for x in Episodes(load_split(data, "val")).batch(rng, 1))
task = net.refine(net.embed_task(support, labels), support, labels)  # MATE: refinement
classifier.backbone = net.conditioned(task)  # MATE
classifier.process_support_set(support, labels)
print(f"A new task: {(classifier(query).argmax(1) == answers).float().mean():.0%} right")
