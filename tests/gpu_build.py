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


def build(launches):
    """Compile, for every target, each kernel that the module-level function `launches` would run.

    It runs in a process without the interpreter, and calls Triton bodies on meta tensors. The result
    has one entry for each variant: `name`, `launches`, and on sm_90 `registers` and `spilled_bytes`.
    """
    command = [sys.executable, "-m", __name__, launches.__module__, launches.__name__]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return [SimpleNamespace(**variant) for variant in json.loads(done.stdout.splitlines()[-1])]


def _resources(binary):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
    return {"registers": registers, "spilled_bytes": stack}


def _main(module, function):
    import triton
    from triton.backends.compiler import GPUTarget

    from trajops._runtime import ops
    from trajops._runtime.gpu import jit

    variants = {}

    def compile_instead(kernel, programs, /, **arguments):
        for index, (name, target) in enumerate(TARGETS.items()):
            driver = SimpleNamespace(
                get_current_device=lambda index=index: index,
                get_current_stream=lambda device: 0,
                get_current_target=lambda target=target: GPUTarget(*target),
            )
            triton.runtime.driver.set_active(driver)
            compiled = kernel.run(grid=(programs,), warmup=True, **arguments)
            if name == "sm_90":
                if compiled.hash not in variants:
                    resources = _resources(compiled.asm["cubin"])
                    variants[compiled.hash] = {"name": compiled.name, "launches": 0, **resources}
                variants[compiled.hash]["launches"] += 1

    ops.is_eager = lambda *_: True  # Or meta tensors would skip the bodies.
    jit.launch = compile_instead  # Bodies are imported at first use, so they find this one.
    getattr(import_module(module), function)()
    print(json.dumps(list(variants.values())))


if __name__ == "__main__":
    _main(*sys.argv[1:])
