"""R2D2 on CIFAR-FS or miniImageNet: train a baseline, then freeze it and train MATE on top.

python examples/r2d2.py DATA [STEPS]
"""

import sys

import numpy as np
import torch

from mate_plugin import wrap_backbone
from mate_plugin.heads import R2D2Head
from mate_plugin.reference import Conv4, Episodes, load_split

data, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
device, rng = "cuda" if torch.cuda.is_available() else "cpu", np.random.default_rng(0)
episodes = Episodes(load_split(data, "train"), n_query=6, device=device)
backbone, head = Conv4().to(device), R2D2Head().to(device)


def fit(name, model, features):
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], lr=1e-3)
    for step in range(steps):
        support, labels, query, answers = (part[0] for part in episodes.batch(rng, 1, augment=True))
        logits = head(*features(query, support, labels), labels)
        loss = torch.nn.functional.cross_entropy(logits, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{name} step {step}: loss {loss.item():.3f}")


def plain(query, support, labels):
    return backbone(query), backbone(support)


def with_mate(query, support, labels):
    task = net.embed_task(support, labels)  # MATE
    return net(query, task=task), net(support, task=task)  # MATE


fit("baseline", backbone, plain)
example = episodes.batch(rng, 1).support_images[0]
net = wrap_backbone(backbone, example, freeze_backbone=True)  # MATE
fit("MATE", net, with_mate)
