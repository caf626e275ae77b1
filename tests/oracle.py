"""Small backbones, and a plain implementation of the conditioned pass to judge the real one by."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mate_plugin import wrap_backbone


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += x
        return y.relu_()


class Net(nn.Module):
    """`reentrant` is None for no checkpointing."""

    def __init__(self, reentrant=None, width=6):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.bn = nn.BatchNorm2d(width)
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.gain = nn.Parameter(torch.ones(()))
        self.reentrant = reentrant

    def forward_features(self, x):
        x = self.bn(self.stem(x)).relu()
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x

    def forward(self, images, offset=0.0):
        pooled = nn.functional.adaptive_avg_pool2d(self.forward_features(images), 2)
        return self.gain * pooled.flatten(1) + offset


def episode(tasks=None, size=8, dtype=torch.float64):
    """Support images, their labels, and query images."""
    lead = () if tasks is None else (tasks,)
    labels = torch.tensor([7, -2, 3, 3, 7, -2]).expand(*lead, 6)
    support, query = (torch.randn(*lead, n, 3, size, size, dtype=dtype) for n in (6, 4))
    return support, labels, query


def perturb(net, size=0.1):
    """Move the adapter away from the identity, as training would."""
    with torch.no_grad():
        for parameter in net.adapter_parameters():
            parameter.add_(size * torch.randn_like(parameter))
    return net


def trained(backbone=None, dtype=torch.float64, **options):
    backbone = (backbone or Net()).to(dtype)
    return perturb(wrap_backbone(backbone, episode(dtype=dtype)[0], **options))


def conditioned(net, images, task):
    """Pass 2 of a wrapped `Net` for (T, rows, …) images, written out by hand."""
    duals, films = list(net.mate.film.norms.values()), net.mate.values(task).by_layer()

    def norm(position, x):
        first, own = duals[position].first, duals[position].difference
        if first.training and not own.tracked:
            for name in ("running_mean", "running_var", "num_batches_tracked"):
                getattr(own, name).copy_(getattr(first, name))
            own.tracked += 1
        own.num_batches_tracked += first.training
        source = own if own.tracked else first
        weight, bias = first.weight + own.weight_offset, first.bias + own.bias_offset
        x = nn.functional.batch_norm(
            x, source.running_mean, source.running_var, weight, bias, first.training
        )
        scale, shift = (
            part.repeat_interleave(images.shape[1], 0)[:, :, None, None] for part in films[position]
        )
        return x * scale + shift

    x = norm(0, net.stem(images.flatten(0, 1))).relu()
    for position, block in enumerate(net.blocks, 1):
        x = (norm(position, block.conv(x)) + x).relu()
    pooled = nn.functional.adaptive_avg_pool2d(x, 2).flatten(1)
    return (net.gain * pooled).unflatten(0, images.shape[:2])


def reference_copy(net):
    """A float64 copy that does no checkpointing."""
    twin = copy.deepcopy(net).double()
    twin.reentrant = None
    return twin


def gradients(net):
    return {name: p.grad for name, p in net.named_parameters() if p.grad is not None}


def outputs(net, tasks=slice(None)):
    """The conditioned features of some fixed episodes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        support, labels, query = (part[tasks] for part in episode(2, dtype=net.stem.weight.dtype))
    return net.eval()(query, support_images=support, support_labels=labels).query


def fit(net, call=None, steps=6, optimizer=torch.optim.Adam):
    """A few steps on fixed episodes, in whatever mode `net` is in."""
    torch.manual_seed(2)
    optimizer = optimizer([p for p in net.parameters() if p.requires_grad], 0.01)
    for _ in range(steps):
        support, labels, query = episode(2, dtype=net.stem.weight.dtype)
        optimizer.zero_grad()
        if call:
            features = call(net, support, labels, query)
        else:
            features = net(query, support_images=support, support_labels=labels).query
        (features - 1).square().mean().backward()
        optimizer.step()
    return net


def clone(module):
    """As MAML libraries make for each task: new parameters in the graph, and shared buffers."""
    twin = object.__new__(type(module))
    twin.__dict__ = vars(module) | {"_buffers": dict(module._buffers)}
    twin._parameters = {k: v if v is None else v.clone() for k, v in module._parameters.items()}
    twin._modules = {name: clone(child) for name, child in module._modules.items()}
    return twin
