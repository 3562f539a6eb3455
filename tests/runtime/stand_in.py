"""A device that has no kernels and, like MPS, no float64. Its memory is the CPU's, under another name.

Importing this registers it for good, so only a process of its own may.
"""

import ctypes
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trajops._runtime import dtypes

_setup_privateuseone_for_python_backend("standin")
dtypes._WITHOUT_FLOAT64.add("standin")
DEVICE = torch.device("standin", 0)
launches = Counter()  # By op. A copy to the CPU counts as "read".

aten, _CPU_KEY = torch.ops.aten, torch.DispatchKeySet(torch.DispatchKey.CPU)
_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, kind):
    """The same memory. A DLPack tensor's kind of device follows its address."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(_address(capsule, b"dltensor") + 8).value = kind
    return torch.from_dlpack(capsule)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def _as_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    return _relabelled(value, _DLPACK_CPU) if value.numel() else torch.empty(value.shape, dtype=value.dtype)


def _as_ours(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype in (torch.float64, torch.complex128):
        raise TypeError("the stand-in device has no float64")
    return _relabelled(value, _DLPACK_OTHER)


def _on_the_cpu(op, *args, **kwargs):
    """Runs the CPU's kernel. As on a GPU, only indices, single numbers and copies may mix devices."""
    args = [  # Torch has unwrapped the integers that it had made tensors of.
        torch.tensor(value) if type(value) is int and str(slot.type) == "Tensor" else value
        for value, slot in zip(args, op._schema.arguments, strict=False)
    ]
    name, leaves = op.overloadpacket.__name__, tree_leaves((args, kwargs))
    if "index" not in name and any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in leaves):
        raise RuntimeError(f"{op} got tensors on two devices")
    launches[name] += "empty" not in name
    cpu_args, cpu_kwargs = tree_map(_as_cpu, (args, kwargs))
    results = op(*cpu_args, **cpu_kwargs)
    given = {id(cpu): ours for cpu, ours in zip(tree_leaves((cpu_args, cpu_kwargs)), leaves, strict=True)}

    def returned(result):
        if not isinstance(result, torch.Tensor) or (ours := given.get(id(result))) is None:
            return _as_ours(result)
        if ours.shape != result.shape:  # An empty `out` has grown.
            ours.data = _as_ours(result)
        return ours

    return tree_map(returned, results)


def _copy(source, target, non_blocking=False):
    launches["read" if target.is_cpu else "copy"] += 1
    if target.dtype == torch.float64:
        raise TypeError("the stand-in device has no float64")
    _as_cpu(target).copy_(_as_cpu(source))
    return target


_fallback, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_on_the_cpu, "PrivateUse1")
_aten.impl("_copy_from", _copy, "PrivateUse1")
for _view in aten.as_strided, aten.view, aten._reshape_alias, aten.unfold:  # These touch no memory.
    _aten.impl(_view.default, lambda *args, op=_view.default: op.redispatch(_CPU_KEY, *args), "PrivateUse1")
