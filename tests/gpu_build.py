"""Compiles Triton kernels for GPUs that are not there."""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def build(launches, targets=tuple(TARGETS)):
    """Compile, for each target, each kernel that the module-level function `launches` would run.

    It runs in a process without the interpreter, and calls Triton bodies on meta tensors. The result
    has one entry for each variant: `name`, `launches`, the `programs` of each launch, and for sm_90, which
    must be among the targets, `registers`, `spilled_bytes`, `shared_bytes`, the number of `mma` (tensor
    core) instructions, and `accesses`. Those are the loads and stores of blocks in global memory:

        kind        "load" or "store"
        argument    the name of the kernel's argument that the pointers come from
        shape       the block's
        axis        the axis along which neighbouring lanes lie. To coalesce, it is the contiguous one.
        per_thread  how many neighbours along that axis one thread holds. Over 1, it can use wide accesses.
        run         how many neighbours along that axis one warp holds
    """
    command = [sys.executable, "-m", __name__, launches.__module__, launches.__name__, *targets]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1], object_hook=lambda fields: SimpleNamespace(**fields))


def _resources(binary):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
    return {"registers": registers, "spilled_bytes": stack}


def _accesses(ttgir):
    layouts = dict(re.findall(r"^(#\w+) = (.*)", ttgir, re.MULTILINE))
    roots = {}  # Where a value's first operands lead back to, which for pointers is an argument.
    for line in ttgir.splitlines():
        for value, first in re.findall(r"%([\w.]+) = (?:arith.select %[\w.]+, |[\w.]+ )?%([\w.]+)", line):
            roots[value] = roots.get(first, first)
        found = re.search(
            r"(tt.load|tt.store|async_copy_global_to_local) %([\w.#]+).* tensor<([\dx]+)x!tt.ptr<\w+>, (.*?)>"
            r"(?: ->|$| loc)",
            line,
        )
        if found:
            op, value, shape, layout = found.groups()
            shape = [int(size) for size in shape.split("x")]
            kind, argument = "store" if op == "tt.store" else "load", roots.get(value, value)
            yield {"kind": kind, "argument": argument, "shape": shape, **_spread(layouts.get(layout), shape)}


def _spread(layout, shape):
    """How a warp lies over a block. Only a blocked layout says so plainly: others give None."""
    if layout is None or not layout.startswith("#ttg.blocked"):
        return dict.fromkeys(("axis", "per_thread", "run"))
    per_thread, lanes, order = (
        json.loads(re.search(rf"{field} = (\[.*?\])", layout)[1])
        for field in ("sizePerThread", "threadsPerWarp", "order")
    )
    axis = next((axis for axis in order if shape[axis] > 1), order[0])
    run = min(per_thread[axis] * lanes[axis], shape[axis])
    return {"axis": axis, "per_thread": min(per_thread[axis], run), "run": run}


def _describe(compiled):
    return {
        "name": compiled.name,
        "launches": 0,
        "programs": [],
        "shared_bytes": compiled.metadata.shared,
        "mma": len(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)", compiled.asm["ptx"])),
        "accesses": list(_accesses(compiled.asm["ttgir"])),
        **_resources(compiled.asm["cubin"]),
    }


def _main(module, function, *targets):
    import triton
    from triton.backends.compiler import GPUTarget

    from trajops._runtime import ops
    from trajops._runtime.gpu import jit

    variants = {}

    def compile_instead(kernel, programs, /, **arguments):
        for index, name in enumerate(targets):
            driver = SimpleNamespace(
                get_current_device=lambda index=index: index,
                get_current_stream=lambda device: 0,
                get_current_target=lambda name=name: GPUTarget(*TARGETS[name]),
            )
            triton.runtime.driver.set_active(driver)
            compiled = kernel.run(grid=(programs,), warmup=True, **arguments)
            if name == "sm_90":
                if compiled.hash not in variants:
                    variants[compiled.hash] = _describe(compiled)
                variants[compiled.hash]["launches"] += 1
                variants[compiled.hash]["programs"].append(programs)

    ops.is_eager = lambda *_: True  # Or meta tensors would skip the bodies.
    jit.launch = compile_instead  # Bodies are imported at first use, so they find this one.
    getattr(import_module(module), function)()
    print(json.dumps(list(variants.values())))


if __name__ == "__main__":
    _main(*sys.argv[1:])
