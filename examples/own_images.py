"""Adapt a frozen timm model to your own class folders, and export it for one task.

python examples/own_images.py FOLDER [STEPS] [TIMM_MODEL]
"""

import sys

import numpy as np
import timm
import torch
from torch.nn.functional import cross_entropy, normalize

from mate_plugin import wrap_backbone
from mate_plugin.heads import ProtoNetHead
from mate_plugin.reference import Episodes, Preprocess, load_split

folder, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 400
name = sys.argv[3] if len(sys.argv) > 3 else "resnet18.a1_in1k"
backbone = timm.create_model(name, pretrained=True, num_classes=0)
mean, std = (tuple(255 * v for v in backbone.pretrained_cfg[key]) for key in ("mean", "std"))
train, new = (
    Episodes(load_split(folder, split, image_size=64), 5, 5, 5, Preprocess(mean, std, padding=4))
    for split in ("train", "test")
)
rng = np.random.default_rng(0)

net = wrap_backbone(backbone, torch.zeros(2, 3, 64, 64), freeze_backbone=True)
head, optimizer = ProtoNetHead(), torch.optim.AdamW(net.adapter_parameters(), lr=1e-3)


def logits(query, support, labels):
    """Ten times the cosine, up to a constant."""
    return 5 * query.shape[-1] * head(normalize(query, dim=-1), normalize(support, dim=-1), labels)


for step in range(steps):
    support, labels, query, answers = train.batch(rng, 4, augment=True)
    episode = net(query, support_images=support, support_labels=labels)
    loss = cross_entropy(logits(episode.query, episode.support, labels).mT, answers)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
net.save_adapter("adapter.safetensors")

support, labels, query, answers = (part[0] for part in new.batch(rng, 1))
plain = net.eval().specialize(net.embed_task(support, labels))  # a timm model again
hits = logits(plain(query), plain(support), labels).argmax(1) == answers
print(f"One task of unseen classes: {hits.sum()} of {len(hits)} right")
shapes = [{0: torch.export.Dim.AUTO}]
torch.export.save(torch.export.export(plain, (query,), dynamic_shapes=shapes), "specialized.pt2")
