import cvxpy as cp
import pytest
import torch
from torch.testing import assert_close

from benchmarks.solver import dense_weights
from mate_plugin import MATEEmbedder, svm
from mate_plugin.heads import MetaOptNetHead
from mate_plugin.svm import newton


def task(ways, shots, features, scale=1.0, tasks=1):
    points = scale * torch.randn(tasks, ways * shots, features, dtype=torch.float64)
    return points, torch.eye(ways, dtype=torch.float64).repeat(tasks, 1, shots)


def cvxpy_dual(points, targets):
    dual = cp.Variable(targets.shape)
    objective = (cp.sum_squares(dual @ points.numpy()) + cp.sum_squares(dual)) / 2
    objective -= cp.sum(cp.multiply(targets.numpy(), dual))
    constraints = [dual <= 0.1 * targets.numpy(), cp.sum(dual, axis=0) == 0]
    cp.Problem(cp.Minimize(objective), constraints).solve(
        cp.CLARABEL, tol_gap_abs=1e-13, tol_gap_rel=1e-13, tol_feas=1e-13
    )
    return torch.from_numpy(dual.value)


def optimality_error(solution):
    """The largest violation of the KKT conditions, which is 0 at the optimum and nowhere else."""
    problem, dual = solution.problem, solution.dual
    descent = problem.targets - dual @ problem.hessian
    pressure = descent - descent.amin(1, keepdim=True)
    size = dual.abs().amax((1, 2), keepdim=True)
    complementarity = torch.minimum(pressure, (problem.upper - dual) / size).abs().max()
    return max(complementarity, (dual.sum(1, keepdim=True) / size).abs().max())


def finite_differences(function, points, step=1e-6):
    shifts = step * torch.eye(points.numel(), dtype=points.dtype).view(-1, *points.shape)
    slopes = [(function(points + h) - function(points - h)) / (2 * step) for h in shifts]
    return torch.stack(slopes).view_as(points)


SHAPES = [(2, 1, 5, 1.0), (5, 1, 12, 3.0), (4, 3, 10, 0.3), (4, 3, 10, 2.0), (3, 8, 3, 5.0)]


@pytest.mark.parametrize("shape", [*SHAPES, (10, 10, 8, 100.0), (5, 5, 8, 100.0)])
def test_solution_matches_cvxpy(shape):
    points, targets = task(*shape)
    dual = svm.solve(points, targets, 0.1, 1.0).dual[0]
    assert_close(dual, cvxpy_dual(points[0], targets[0]), atol=1e-7, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_margin_gradient_matches_finite_differences(shape):
    points, targets = task(*shape)
    expected = finite_differences(
        lambda x: svm.solve(x, targets, 0.1, 1.0).weights().square().sum(), points
    )
    found = torch.bmm(*svm.margin_gradient(points, targets, 0.1, 1.0))
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_head_backward_matches_finite_differences(shape, training):
    points, targets = task(*shape)
    head, labels = MetaOptNetHead().double().train(training), targets.argmax(1)
    query = torch.randn(1, 3, shape[2], dtype=torch.float64)
    weights = torch.randn(1, 3, shape[0], dtype=torch.float64)

    def loss(x):
        return (head(query, x, labels) * weights).sum()

    (found,) = torch.autograd.grad(loss(points.requires_grad_()), points)
    with torch.no_grad():
        expected = finite_differences(loss, points)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("scale", [1e-3, 1, 1e2, 1e3])
@pytest.mark.parametrize("shape", [(2, 1, 1), (5, 5, 8), (10, 10, 8), (5, 4, 300), (50, 1, 64)])
@pytest.mark.parametrize("repeats", [False, True])
def test_converges(shape, scale, repeats):
    points, targets = task(*shape, scale, tasks=2)
    if repeats:  # within a class, and under two labels
        points = points.relu()[:, torch.randint(1 + points.shape[1] // 3, points.shape[1:2])]
    assert optimality_error(svm.solve(points, targets, 0.1, 1.0)) < 1e-5


@pytest.mark.parametrize("scale", [1e-30, 1e8, 1e30])
def test_extreme_scales_give_finite_attention(scale):
    points, targets = task(5, 5, 8, scale)
    attention = MATEEmbedder().attention(points.float(), targets.argmax(1))
    assert_close(attention.sum(), torch.tensor(8.0))


def test_a_hard_task_does_not_spoil_its_batch(monkeypatch):
    points, targets = task(5, 5, 8, tasks=3)
    points[1] *= 300
    sure, rescued = svm.solution._solve_surely, []
    monkeypatch.setattr(
        svm.solution, "_solve_surely", lambda p: rescued.append(len(p.targets)) or sure(p)
    )
    together = MATEEmbedder()(points, targets.argmax(1))
    assert rescued == [1]
    alone = [MATEEmbedder()(x, y.argmax(0)) for x, y in zip(points, targets, strict=True)]
    assert_close(together, torch.stack(alone), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("shape", [(6, 4, 40, 1.0), (6, 4, 40, 20.0), (4, 10, 6, 2.0)])
def test_the_system_for_large_tasks_agrees_with_the_factored_one(shape, monkeypatch):
    points, targets = task(*shape, tasks=2)
    head = MetaOptNetHead().double().eval()

    def results():
        x = points.clone().requires_grad_()
        early = head(points, x, targets.argmax(1))
        gradient = torch.bmm(*svm.margin_gradient(points, targets, 0.1, 1.0))
        return gradient / gradient.norm(), early, torch.autograd.grad(early[..., 0].sum(), x)

    expected = results()
    monkeypatch.setattr(newton, "Factored", newton.Iterative)
    assert_close(results(), expected, rtol=1e-3, atol=1e-4)


def test_a_wide_task_gets_the_whole_kernel_matrix():
    points, targets = task(5, 15, 16_000, tasks=2)
    hessian = svm.solve(points, targets, 0.1, 1.0).problem.hessian
    assert_close(hessian, points @ points.mT + torch.eye(75))


def test_cvxpylayers_agrees():
    points, targets = task(3, 3, 12, tasks=2)
    labels = targets.argmax(1)
    with torch.inference_mode():
        reference = MATEEmbedder(solver="cvxpylayers")(points, labels)
    assert_close(reference, MATEEmbedder()(points, labels), atol=1e-6, rtol=1e-6)
    results = []
    for solver in svm.SOLVERS:
        x = points.clone().requires_grad_()
        logits = MetaOptNetHead(solver=solver).double()(points, x, labels)
        results.append((logits, *torch.autograd.grad(logits.square().sum(), x)))
    assert_close(*results, atol=1e-6, rtol=1e-6)


def test_early_stopping_approaches_the_solution():
    points, targets = task(5, 5, 30)
    exact = svm.svm_weights(points, targets, 0.1, 1.0)
    errors = [
        (svm.svm_weights(points, targets, 0.1, 1.0, iterations=i) - exact).norm()
        for i in (3, 6, 10)
    ]
    assert errors[0] > 1e-2 > errors[2] and errors[0] > errors[1] > errors[2]


def test_early_stopping_is_the_papers():
    pytest.importorskip("qpth")
    points, targets = task(5, 5, 30, tasks=2)
    expected = dense_weights(points, targets.argmax(1), maxIter=3)
    assert_close(
        MetaOptNetHead().double().eval()(points, points, targets.argmax(1)), points @ expected
    )
