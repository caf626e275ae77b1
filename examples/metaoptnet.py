"""MetaOptNet with ResNet-12 on CIFAR-FS or miniImageNet, with the paper's FiLM regulariser.

python examples/metaoptnet.py DATA [STEPS]
"""

import sys

import numpy as np
import torch

from mate_plugin import wrap_backbone
from mate_plugin.heads import MetaOptNetHead
from mate_plugin.reference import Episodes, ResNet12, load_split

data, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
device, rng = "cuda" if torch.cuda.is_available() else "cpu", np.random.default_rng(0)
episodes = Episodes(load_split(data, "train"), n_query=6, device=device)
example = episodes.batch(rng, 1).support_images[0]

backbone = ResNet12(dropblock_size=2 if example.shape[-1] <= 32 else 5).to(device)
net = wrap_backbone(backbone, example)  # MATE
head = MetaOptNetHead().to(device)
parameters = [*net.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)

for step in range(steps):
    support, labels, query, answers = episodes.batch(rng, 2, augment=True)
    task = net.embed_task(support, labels)  # MATE
    logits = head(net(query, task=task), net(support, task=task), labels)  # MATE: task=
    loss = torch.nn.functional.cross_entropy(logits.mT, answers)
    optimizer.zero_grad()
    (loss + net.film_penalty(task)).backward()  # MATE: the penalty
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
