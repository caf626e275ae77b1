"""BatchNorm with a weight and a bias for each task.

Norm and FiLM together are one scale and one shift for each task and channel. Applied as such they
take the passes over memory that the norm takes alone, and save only its input for backward.
"""

from typing import Any

import torch
from torch import Tensor, nn


def task_batch_norm(norm: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`norm(x)`, with rows t of the (T, C) `weight` and `bias` for the t-th chunk of `x`."""
    mean, variance = norm.running_mean, norm.running_var
    from_batch = norm.training or mean is None
    if from_batch:
        momentum = norm.momentum or 0.0
        if norm.training and norm.track_running_stats:
            norm.num_batches_tracked.add_(1)
            if norm.momentum is None:
                momentum = 1 / float(norm.num_batches_tracked)
        else:
            mean = variance = None
        mean, variance = torch.batch_norm_update_stats(x.detach(), mean, variance, momentum)
    statistics = (part.to(weight.dtype, copy=not from_batch) for part in (mean, variance))
    return _TaskBatchNorm.apply(x, weight, bias, *statistics, norm.eps, from_batch)


class _TaskBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weights, biases, mean, variance, ctx.eps, ctx.from_batch = inputs
        ctx.save_for_backward(x, weights, biases, mean, variance)
        out, unused = torch.empty_like(x), (mean.new_empty(0), mean.new_empty(0))
        chunks = zip(x.chunk(len(weights)), out.chunk(len(weights)), weights, biases, strict=True)
        for part, result, weight, bias in chunks:
            torch.native_batch_norm(
                part, weight, bias, mean, variance, False, 0.0, ctx.eps, out=(result, *unused)
            )
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        backward = _differentiable_backward if torch.is_grad_enabled() else _backward
        return *backward(ctx, gradient), None, None, None, None


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, _, mean, variance = ctx.saved_tensors
    tasks, per_channel = len(weights), (-1, *[1] * (x.ndim - 2))
    inverse_std = (variance + ctx.eps).rsqrt()
    statistics = mean, variance, mean, inverse_std  # a CPU reads the first two, and CUDA the others
    sums = [
        torch.ops.aten.native_batch_norm_backward(
            *chunk, *statistics, False, ctx.eps, [False, True, True]
        )[1:]
        for chunk in zip(gradient.chunk(tasks), x.chunk(tasks), weights, strict=True)
    ]
    for_weights, for_biases = (torch.stack(parts) for parts in zip(*sums, strict=True))
    if not ctx.needs_input_grad[0]:
        return None, for_weights, for_biases
    gains = weights * inverse_std
    if ctx.from_batch:  # the part through the statistics is itself a batch norm of x
        count = x.numel() // x.shape[1]
        slope, offset = (-(gains * part).sum(0) / count for part in (for_weights, for_biases))
        for_x = torch.native_batch_norm(x, slope, offset, mean, variance, False, 0.0, ctx.eps)[0]
    else:
        for_x = torch.empty_like(x)
    for part, result, gain in zip(gradient.chunk(tasks), for_x.chunk(tasks), gains, strict=True):
        gain = gain.to(x.dtype).view(per_channel)  # rounded no more than the gradient itself
        result.addcmul_(part, gain) if ctx.from_batch else torch.mul(part, gain, out=result)
    return for_x, for_weights, for_biases


def _differentiable_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`, as MAML needs: autograd on the same function, written plainly."""
    *inputs, mean, variance = ctx.saved_tensors
    # Views, so that autograd does not also follow x back to the weights through earlier layers.
    x, weights, biases = inputs = [part.view_as(part) for part in inputs]
    if ctx.from_batch:
        mean = variance = None
    normal = nn.functional.batch_norm(x, mean, variance, training=ctx.from_batch, eps=ctx.eps)
    shape = (len(weights), 1, -1, *[1] * (x.ndim - 2))
    out = normal.unflatten(0, (len(weights), -1)) * weights.view(shape) + biases.view(shape)
    needed = [part for part in inputs if part.requires_grad]
    found = iter(torch.autograd.grad(out.flatten(0, 1), needed, gradient, create_graph=True))
    return tuple(next(found) if part.requires_grad else None for part in inputs)
