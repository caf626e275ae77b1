"""ProtoNets on CIFAR-FS or miniImageNet, with the whole episode in one call.

python examples/protonet.py DATA [STEPS]
"""

import sys

import numpy as np
import torch

from mate_plugin import wrap_backbone
from mate_plugin.heads import ProtoNetHead
from mate_plugin.reference import Conv4, Episodes, interval, load_split

data, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
device, rng = "cuda" if torch.cuda.is_available() else "cpu", np.random.default_rng(0)
train = Episodes(load_split(data, "train"), n_query=6, device=device)
val = Episodes(load_split(data, "val"), device=device)

net, head = Conv4().to(device), ProtoNetHead().to(device)
net = wrap_backbone(net, train.batch(rng, 1).support_images[0])  # MATE


def logits(support, labels, query):
    episode = net(query, support_images=support, support_labels=labels)  # MATE
    return head(episode.query, episode.support, labels)


optimizer = torch.optim.AdamW([*net.parameters(), *head.parameters()], lr=1e-3)
for _ in range(steps):
    *inputs, answers = train.batch(rng, 4, augment=True)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits(*inputs).mT, answers).backward()
    optimizer.step()

net.eval()
with torch.no_grad():
    batches = (val.batch(rng, 1) for _ in range(min(2 * steps, 500)))
    hits = torch.cat([logits(*inputs).argmax(2) == answers for *inputs, answers in batches])
print(f"Validation accuracy: {interval(100 * hits.float().mean(1).cpu().numpy())} %")
