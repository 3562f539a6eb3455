import torch
import triton.language as tl

from trajops._runtime.gpu.jit import kernel, launch


@kernel
def _scale(source, target, count: tl.int64, factor: tl.float64, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, index < count) * factor, index < count)


def scale(x, factor):
    result = torch.empty_like(x)
    launch(_scale, -(-len(x) // 128), source=x, target=result, count=len(x), factor=factor, BLOCK=128)
    return result


def launches():
    for count in (1, 16, 1000, 2**33):
        scale(torch.empty(count, dtype=torch.float64, device="meta"), 0.1)
