"""Imports run one way, and torch's private names stay in one folder and keep their meaning."""

import ast
import graphlib
import inspect
from pathlib import Path

import torch
from torch import nn

from mate_plugin._torch.autograd import after_backward, fills_grads, is_functional

PACKAGE = Path(__file__).parents[1] / "mate_plugin"
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
OF_A_MODULE = {name for name in dir(nn.Module()) if name[0] == "_" and name[1] != "_"}


def test_there_is_no_import_circle():
    def imported(path):
        for node in ast.walk(TREES[path]):
            if isinstance(node, ast.ImportFrom) and node.level:
                place = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for name in node.names:
                    options = (place / f"{name.name}.py", place / name.name / "__init__.py")
                    options += (place.with_suffix(".py"), place / "__init__.py")
                    yield next(option for option in options if option in TREES)

    graph = {path: set(imported(path)) for path in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            yield from (
                n for n in (*node.module.split("."), *(a.name for a in node.names)) if n[0] == "_"
            )
        name = getattr(node, "attr", None) or getattr(node, "name", None)
        name = node.value if isinstance(node, ast.Constant) else name
        of_torch = isinstance(node, ast.Attribute) and ast.unparse(node).startswith(
            ("torch.", "nn.")
        )
        if isinstance(name, str) and (name in OF_A_MODULE or (of_torch and name[0] == "_")):
            yield name


def test_private_names_stay_in_one_folder():
    found = {(path, name) for path, tree in TREES.items() for name in private_names(tree)}
    assert {path.parent.name for path, _ in found} == {"_torch"}


def test_a_module_has_the_state_that_copies_and_overlays_know_of():
    hooks = "forward forward_pre backward backward_pre state_dict state_dict_pre"
    hooks += " load_state_dict_pre load_state_dict_post"
    known = {f"_{kind}_hooks" for kind in hooks.split()}
    known |= {"_forward_hooks_with_kwargs", "_forward_hooks_always_called"}
    known |= {"_forward_pre_hooks_with_kwargs", "_is_full_backward_hook", "training"}
    known |= {"_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"}
    assert vars(nn.Module()).keys() == known
    assert nn.Module._compiled_call_impl is None and nn.Module._version == 1
    assert nn.Module()._replicate_for_data_parallel()._is_replica
    assert "_orig_mod" in torch.compile(nn.ReLU())._modules
    for name, count in {"_apply": 3, "_save_to_state_dict": 4, "_load_from_state_dict": 8}.items():
        assert len(inspect.signature(getattr(nn.Module, name)).parameters) == count


def test_autograd_tells_its_passes_apart():
    x, ran = torch.ones((), requires_grad=True), []
    for differentiate in (lambda y: torch.autograd.grad(y, x), torch.Tensor.backward):
        y = 2 * x
        y.register_hook(
            lambda _: ran.append(fills_grads()) or after_backward(lambda: ran.append(x.grad))
        )
        differentiate(y)
    assert ran == [False, None, True, 2]
    assert not is_functional() and torch.func.grad(lambda x: x * is_functional())(x) == 1
