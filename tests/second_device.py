"""A stand-in accelerator on CPU memory. It refuses mixed devices and counts waits, as CUDA would.

It takes torch's one slot for a custom device, so it runs in a process of its own.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("far", _Backend())
DEVICE = torch.device("far", 0)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READING = (aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero)
READING += (aten._unique2, aten._linalg_check_errors)


class State:
    waits = 0
    has_float64 = True


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, near):
        if near.dtype == torch.float64 and not State.has_float64:
            raise TypeError("This device has no float64.")
        far = cls._make_wrapper_subclass(
            cls, near.shape, near.stride(), near.storage_offset(), dtype=near.dtype, device=DEVICE
        )
        far.near = near
        return far

    def __repr__(self):
        return f"Far({self.near})"

    def tolist(self):
        State.waits += 1
        return self.near.tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _execute(op, args, kwargs or {})


def _execute(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    far = {id(t.near): t for t in tensors if isinstance(t, Far)}
    ends_far = kwargs["device"].type == "far" if kwargs.get("device") else bool(far)
    if not far and not ends_far:
        return op(*args, **kwargs)
    family = op.overloadpacket
    if family is aten.copy_:
        ends_far = isinstance(args[0], Far)
    if family in (aten.copy_, aten._to_copy):
        crosses = isinstance(args[family is aten.copy_], Far) != ends_far
        is_queued = ends_far and (kwargs.get("non_blocking") or True in args[2:])
        State.waits += crosses and not is_queued
    elif far:
        indices = args[1] if family in INDEXING and isinstance(args[0], Far) else []
        near = [t for t in tensors if not isinstance(t, Far) and all(t is not i for i in indices)]
        if any(t.ndim or (op._schema.is_mutable and t is args[0]) for t in near):
            raise RuntimeError(f"{op} got tensors on two devices.")
        by_mask = any(i is not None and i.dtype == torch.bool for i in indices)
        State.waits += family in READING or by_mask
    plain_args, plain_kwargs = tree_map_only(Far, lambda t: t.near, (args, kwargs))
    output = op(
        *plain_args, **plain_kwargs | {k: torch.device("cpu") for k in kwargs if k == "device"}
    )

    def send(near):
        if not op.is_view:
            return far[id(near)] if id(near) in far else Far(near)
        with torch.inference_mode(args[0].is_inference()):
            return Far(near)

    return tree_map_only(torch.Tensor, send, output) if ends_far else output


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in READING and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs or {})
        return _execute(op, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These make a tensor from Python values without going through an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], list):
            args = (args[0], torch.tensor(args[1]))
        return function(*args, **kwargs)


@contextmanager
def second_device(has_float64=True):
    State.has_float64 = has_float64
    with torch.autograd.set_multithreading_enabled(False), _Constructors(), _Operators():
        yield


def waits(function, *args):
    before = State.waits
    function(*args)
    return State.waits - before
