"""The SVM beside general solvers, and on large tasks."""

from functools import partial
from importlib.util import find_spec

import torch

from mate_plugin import MATEEmbedder
from mate_plugin.heads import MetaOptNetHead

from .measure import DEVICE, distance, ms, once, peak_bytes, require_same, row, seconds, table

# Tasks, ways, shots, features. The solver was tuned on the first five alone.
SHAPES = [(1, 5, 1, 2560), (1, 5, 5, 2560), (8, 5, 5, 2560), (8, 5, 15, 16000), (4, 20, 5, 640)]
SHAPES += [(16, 5, 1, 640), (2, 10, 3, 512), (4, 5, 10, 1600), (1, 20, 1, 256), (1, 2, 20, 384)]
# The usual setting, which is timed, stops short of the optimum. The other is the check on ours.
QPTH_OPTIONS = {
    torch.float32: {"maxIter": 15},
    torch.float64: {"maxIter": 30, "notImprovedLim": 30},
}


def synthetic(tasks, ways, shots, width):
    """Non-negative features with a few strong directions, as a ReLU network gives.

    Independent features would flatter the solver, which would then need a single step.
    """
    centres = torch.randn(tasks, ways, 24).repeat(1, shots, 1)
    signal = (centres + torch.randn_like(centres)) @ torch.randn(24, width) / 7
    features = (signal + 0.3 * torch.randn_like(signal)).relu()
    return features.to(DEVICE), torch.arange(ways, device=DEVICE).repeat(tasks, shots)


def dense_weights(features, labels, **options):
    """ω (T, d, m) from the QP written out in full, with n·m variables, as MetaOptNet solves it."""
    from qpth.qp import QPFunction

    (tasks, n), m = labels.shape, int(labels.max()) + 1
    eye = partial(torch.eye, dtype=features.dtype, device=features.device)
    targets = eye(m)[labels].flatten(1)
    hessian = torch.kron(features @ features.mT, eye(m)[None]) + eye(n * m)
    bounds = eye(n * m).repeat(tasks, 1, 1)
    sums = eye(n).repeat_interleave(m, 1).repeat(tasks, 1, 1)
    solve = QPFunction(verbose=-1, **options or QPTH_OPTIONS[features.dtype])
    dual = solve(hessian, -targets, bounds, 0.1 * targets, sums, features.new_zeros(tasks, n))
    return features.mT @ dual.view(tasks, n, m)


def dense_embedding(features, labels):
    x = features.detach().requires_grad_()
    size = torch.autograd.grad(dense_weights(x, labels).square().sum(), x)[0].abs()
    return (size * features).sum(1) * (x.shape[2] / size.sum((1, 2)))[:, None]


def dense_head(query, support, labels):
    return query @ dense_weights(support, labels)


def forward_and_backward(head, query, support, labels):
    support = support.detach().requires_grad_()
    logits = head(query, support, labels)
    return torch.autograd.grad(logits, support, logits.detach())[0]


def _beside_others(title, sides, inputs):
    """`sides` are ours, qpth's and cvxpylayers', each a function of `inputs(shape)`."""
    if not find_spec("qpth"):
        print(f"\n{title}: skipped without qpth")
        return
    columns = ("ours", "qpth", "cvxpylayers", "our difference", "qpth's difference")
    table(title, "tasks, way, shot, d", *columns)
    for shape in SHAPES:
        *features, labels = inputs(shape)
        ours, qpth, cvx = (partial(side, *features, labels) for side in sides)
        converged = sides[1](*(part.double() for part in features), labels)
        errors = require_same(ours(), converged, 2e-2), f"{distance(qpth(), converged):.0e}"
        mine, theirs = seconds(ours, qpth, rounds=1 if shape[1] * shape[2] > 75 else 3)
        reference = "not run"
        if DEVICE.type == "cpu" and shape[1] ** 2 * shape[2] <= 400:  # or it takes minutes
            require_same(cvx(), ours(), 1e-3)
            reference = f"{once(cvx) / mine:,.0f}×"
        row(str(shape)[1:-1], ms(mine), f"{theirs / mine:.1f}×", reference, *errors)


def embedding():
    sides = (MATEEmbedder(), dense_embedding, MATEEmbedder(solver="cvxpylayers"))
    _beside_others("Features to embedding", sides, lambda shape: synthetic(*shape))


def head():
    ours, cvx = (MetaOptNetHead(solver=name).to(DEVICE) for name in ("torch", "cvxpylayers"))
    sides = [partial(forward_and_backward, head) for head in (ours, dense_head, cvx)]

    def inputs(shape):
        return synthetic(*shape[:2], 6, shape[3])[0], *synthetic(*shape)

    _beside_others("MetaOptNetHead, forward and backward", sides, inputs)


def growth():
    table("Growth, features to embedding", "tasks, way, shot, d", "time", "peak memory")
    usual = (8, 5, 5, 2560)
    tenfold = [(*usual[:i], 10 * usual[i], *usual[i + 1 :]) for i in range(4)]
    for shape in (usual, *tenfold, (1, 200, 5, 512), (1, 1000, 5, 512)):
        run = partial(MATEEmbedder(), *synthetic(*shape))
        (taken,) = seconds(run, budget=1, rounds=1) if shape[1] < 1000 else (once(run),)
        row(str(shape)[1:-1], ms(taken), f"{peak_bytes(run) / 1e6:,.0f} MB")
