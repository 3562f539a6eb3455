"""Runs real Triton, down to its C launcher, on a libcuda whose kernels do nothing. CPU tensors stand in.

As a script it meets each way to fail in turn, and prints what a user saw.
"""

import ctypes
import json
import math
import os
import re
import subprocess
import sys
import sysconfig
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.nvidia import driver as nvidia

from tests.runtime.gpu_kernels import scale
from trajops import Episodes, gae, linear_scan, relative_poses, soft_dtw, unroll, use_backend
from trajops._runtime import backend
from trajops._runtime.gpu import jit
from trajops._runtime.ops import define_op

LIBCUDA = """
#include <cuda.h>
int load_status, launch_status, pointer_status, launches, shared_bytes = 1024;
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)1; return load_status; }
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **values, void **extra) {
    launches += !launch_status;
    return launch_status;
}
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute which, CUdeviceptr pointer) {
    *(CUdeviceptr *)data = pointer;
    return pointer_status;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = shared_bytes;
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction f) {
    *value = 1024;
    return 0;
}
CUresult cuGetErrorString(CUresult status, const char **text) {
    *text = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
        : status == CUDA_ERROR_INVALID_IMAGE ? "device kernel image is invalid"
        : status == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES ? "too many resources requested for launch"
        : "an illegal memory access was encountered";
    return 0;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE, ILLEGAL_ADDRESS, OUT_OF_RESOURCES = 1, 2, 200, 700, 701


class Job(NamedTuple):
    x: Tensor


def doubling(name, body):
    bodies = {"torch": lambda job: job.x * 2, "triton": lambda job: body(job.x)}
    return define_op(name, Job, results=Tensor, bodies=bodies, fake=None)


@jit.kernel
def _transpose(x):
    """It goes through shared memory, and needs more than the mock's 1 kB."""
    row, column = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    tl.store(x + row * 32 + column, tl.load(x + column * 32 + row))


@triton.jit
def _three():
    return tl.arange(0, 3)


@jit.kernel
def _invalid(x):
    tl.store(x + _three(), 0)


plain = doubling("plain", lambda x: scale(x, 2.0))
also_plain = doubling("also_plain", lambda x: scale(x, 2.0))
too_large = doubling("too_large", lambda x: jit.build(_transpose, x=x))
invalid = doubling("invalid", lambda x: jit.launch(_invalid, 1, x=x))
WRONG_ARGUMENTS = {
    "an unknown argument": {"rows": 1},
    "an argument of no known type": {"size": object()},
    "a wrong option": {"num_warps": 3},
}


@jit.kernel
def _clear(x, size):
    tl.store(x + size, 0)


def clear(x, **wrong):
    jit.launch(_clear, 1, **{"x": x, "size": 1} | wrong)


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def build_libcuda(folder):
    """Every function that is not written above succeeds and does nothing."""
    include = Path(nvidia.include_dirs[0])
    declared = set(re.findall(r"\bcu[A-Z]\w+", (include / "cuda.h").read_text()))
    names = {name + suffix for name in declared for suffix in ("", "_v2")}
    (folder / "rest.c").write_text(
        "int nothing() { return 0; }\n"
        + "".join(f'int {name}() __attribute__((weak, alias("nothing")));\n' for name in names)
    )
    (folder / "cuda.c").write_text(LIBCUDA)
    flags = "-shared", "-fPIC", f"-I{include}", "-Wl,-soname,libcuda.so.1"
    subprocess.run(["gcc", *flags, "cuda.c", "rest.c", "-o", "libcuda.so.1"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


class Machine:
    def __init__(self, folder):
        self.libcuda, self.capabilities, self.card = build_libcuda(folder), [(9, 0), (7, 5)], 0
        os.environ.update(TRITON_CACHE_DIR=str(folder / "cache"), TRITON_LIBCUDA_PATH=str(folder))
        nvidia.CudaDriver.is_active = staticmethod(lambda: True)
        torch.cuda.device, torch._C._cuda_getCurrentRawStream = nullcontext, lambda card: 0
        torch.cuda.current_device = lambda: self.card
        torch.cuda.get_device_capability = lambda card: self.capabilities[self.card]
        backend._device_of = lambda tensor: f"cuda:{self.card}"

    def variable(self, name):
        return ctypes.c_int.in_dll(self.libcuda, name)

    def outcome(self, op, card=0):
        """Whether the call took a kernel or the portable path, or else its error."""
        self.card, x, before = card, torch.ones(1024), self.variable("launches").value
        jit._check_capability.cache_clear()  # It goes by the tensor's device, which here is always the CPU.
        try:
            result = op(Job(x))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        if self.variable("launches").value > before:
            return "kernel"
        assert torch.equal(result, x * 2)
        return "portable"

    def meet(self, op=plain, card=0, **statuses):
        """Two calls of `op` and one of another op, then one that forces Triton, then one on card 0."""
        backend._failed.clear()
        backend._warned.clear()
        for name, status in statuses.items():
            self.variable(name).value = status
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen = {"auto": [self.outcome(called, card) for called in (op, op, also_plain)]}
            with use_backend("triton"):
                seen["forced"] = self.outcome(op, card)
        for name in statuses:
            self.variable(name).value = 0
        seen["warnings"] = [str(warning.message) for warning in caught if "trajops" in str(warning.message)]
        return seen | ({"afterwards": self.outcome(also_plain)} if statuses or card else {})


def on_slices(offset):
    """Calls ops on tensors that begin `offset` elements into their memory."""

    def sliced(*shape, dtype=torch.float32):
        return torch.ones(offset + math.prod(shape), dtype=dtype)[offset:].view(shape)

    episodes = Episodes.from_dones(sliced(4, 3, dtype=torch.bool), time_dim=0)
    gae(sliced(4, 3), sliced(4, 3), episodes, last_value=sliced(3))
    linear_scan(sliced(4, 3), sliced(4, 3), episodes)
    relative_poses(sliced(2, 5, 3), sliced(2, 5, 4), sliced(2, 3), sliced(2, 4), order="wxyz")
    soft_dtw(sliced(2, 5, 3), sliced(2, 5, 3), x_lengths=sliced(2, dtype=torch.int64))
    rnn = torch.nn.GRU(2, 4)
    for parameter in rnn.parameters():
        parameter.data = sliced(*parameter.shape)
    unroll(rnn, sliced(4, 3, 2), episodes, sliced(1, 3, 4))[0].backward(sliced(4, 3, 4))


def compiles_for_slices(machine):
    """The kernels that are compiled for aligned tensors, and then for others."""
    machine.card, machine.variable("shared_bytes").value, compiled = 0, 200 * 1024, []
    triton.compiler.compiler.max_shared_mem.cache_clear()
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled[-1].append(
        fn.name.rpartition(".")[2]
    )
    with use_backend("triton"), warnings.catch_warnings():
        warnings.simplefilter("error")
        for offset in 0, 1:
            compiled.append([])
            on_slices(offset)
    return compiled


def main(folder):
    machine, seen = Machine(folder), {}
    # Triton keeps what it has built, so the earliest stages fail first.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_LIBCUDA_PATH")
        # Or Triton would find the driver of a GPU that is hidden from torch.
        patch.delenv("LD_LIBRARY_PATH", raising=False)
        patch.setattr(nvidia, "subprocess", SimpleNamespace(check_output=lambda ldconfig: b""))
        seen["no libcuda"] = machine.meet()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CC", raising=False)
        patch.setenv("PATH", str(folder))
        seen["no compiler"] = machine.meet()
        patch.setenv("CC", "/nonexistent")
        seen["a wrong CC"] = machine.meet()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(folder)})
        seen["no Python.h"] = machine.meet()
    with pytest.MonkeyPatch.context() as patch:
        ptxas = folder / "ptxas"
        ptxas.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec {triton.knobs.nvidia.ptxas.path} "$1"\n'
            "echo 'fatal: no such gpu-name' >&2; exit 255\n"
        )
        ptxas.chmod(0o755)
        patch.setenv("TRITON_PTXAS_PATH", str(ptxas))
        seen["ptxas fails"] = machine.meet()
    seen["an old driver"] = machine.meet(load_status=INVALID_IMAGE)
    seen["no memory to load"] = machine.meet(load_status=OUT_OF_MEMORY)
    seen["all is well"] = machine.meet()
    seen["an old card"] = machine.meet(card=1)
    seen["too much shared memory"] = machine.meet(too_large)
    seen["does not compile"] = machine.meet(invalid)
    seen["too many registers"] = machine.meet(launch_status=OUT_OF_RESOURCES)
    seen["an illegal address"] = machine.meet(launch_status=ILLEGAL_ADDRESS)
    seen["a CPU tensor"] = machine.meet(pointer_status=INVALID_VALUE)
    for index, (trouble, wrong) in enumerate(WRONG_ARGUMENTS.items()):
        op = doubling(f"wrong_{index}", lambda x, wrong=wrong: clear(x, **wrong))
        seen[trouble] = machine.meet(op)
    _clear.add_pre_run_hook(run_out_of_memory)
    seen["torch has no memory"] = machine.meet(doubling("no_memory", clear))
    seen["slices"] = compiles_for_slices(machine)
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
