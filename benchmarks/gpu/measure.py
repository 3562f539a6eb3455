"""What a job does in its process. Each is a generator of messages for `processes.run`.

A dict is a record. A string says what the job turns to, which is all that is known of a crash or a hang.
"""

import statistics
import traceback
from functools import partial

import torch

from benchmarks.gpu.processes import ALONE, summary
from trajops import check, use_backend

OURS, PORTABLE, COMPILED = "trajops", "portable", "torch.compile"
LIMIT = 1e-4  # That of `trajops check`.
COARSE_LIMIT = 1e-2  # For TF32's 11 bits, and for peers, which only have to show that they do the same work.
DTYPE, REPEATS = "float32", 5  # For `trajops check`.
BATCHES, SECONDS = 5, 0.15  # For one figure.
SLOW = 2  # Seconds, beside which an empty allocator costs nothing.
COPIED = 1 << 28  # Bytes: far more than the GPU's cache.


def checked_op(name):
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    yield "trajops check"
    (verdict,) = check.verdicts(check.CASES[name], check.targets_of(DTYPE, "triton")[:1], DTYPE, REPEATS)
    yield {"who": OURS, "verdict": str(verdict)} | ({"fault": verdict.fault} if verdict.fault else {})


def timed_case(gpu, case, compiled):
    """Check the contenders, which compiles them. Then, with the GPU to itself, time those that were right."""
    torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = True
    yield "the inputs and the reference"
    work = _built(gpu, case, torch.float32)
    draws = [work.draw() for _ in range(1 if compiled and work.comparable else max(work.steps, 1))]
    expected, inputs = _reference(gpu, case, draws), draws[-1]

    def anew():
        return _built(gpu, case, torch.float32) if work.steps else work

    if compiled:
        compile = partial(torch.compile, fullgraph=True, dynamic=False, backend=gpu.compiler)
        contenders = {COMPILED: anew().plain(compile)}
    else:
        contenders = {OURS: anew().ours, PORTABLE: anew().ours} | (work.peers or {}) | (work.floors or {})
    for who, function in list(contenders.items()):
        yield f"the first call of {who}"
        found = _attempt(gpu, who, _first_calls, gpu, case, work, who, function, draws, expected)
        yield found
        if "fault" in found:
            del contenders[who]
    del expected, draws
    gpu.release()

    yield ALONE
    if not gpu.interpreted:
        for who, function in contenders.items():
            yield f"timing {who}"
            yield _attempt(gpu, who, _time, gpu, function, inputs)
        if work.moved and OURS in contenders:
            yield {"who": OURS, "moved": work.moved(*inputs), "copy_rate": _copy_rate(gpu)}
    # Last, as a capture that fails can leave torch's allocator and generator unusable.
    if OURS in contenders and not case.on_host:
        yield f"the graph of {OURS}"
        yield _attempt(gpu, OURS, _replay, gpu, case, work, anew().ours, anew().ours)
    if COMPILED in contenders and not work.steps:
        yield f"the graph of {COMPILED}"
        yield _attempt(gpu, COMPILED, _replay, gpu, case, work, contenders[COMPILED], contenders[COMPILED])


def _built(gpu, case, dtype):
    torch.manual_seed(0)
    return case.build(gpu.device, dtype)


def _reference(gpu, case, draws):
    exact = _built(gpu, case, torch.float64).ours
    with use_backend("torch"):
        return [exact(*(x.double() if x.is_floating_point() else x for x in inputs)) for inputs in draws][-1]


def _attempt(gpu, who, function, *arguments):
    """A record of what `function` finds, or of its error. The backend is forced, so that none falls back."""
    try:
        with use_backend("triton" if who == OURS else "torch"):
            return {"who": who} | function(*arguments)
    except Exception as error:
        traceback.print_exc()
        gpu.wait()
        return {"who": who, "fault": summary(error)}


def _compared(results, expected, limit, what):
    errors = [check.error_of(*pair) for pair in zip(results, expected, strict=True)]
    if (largest := max(errors)) > limit:
        raise AssertionError(
            f"result {errors.index(largest)} of {what} is off by {largest:.1e}, over {limit:.0e}"
        )
    return largest


def _first_calls(gpu, case, work, who, function, draws, expected):
    launches = []
    for inputs in draws:
        with check.triton_launches() as launched:
            results = function(*inputs)
        launches.append(len(launched))
    gpu.wait()
    if who in (work.floors or {}):
        return {"unchecked": True}
    if who == OURS and min(launches) < work.launches:
        raise AssertionError(f"it took the portable path: {min(launches)} of {work.launches} kernels ran")
    if who == COMPILED and work.comparable:
        results, expected = (work.comparable(side, *inputs) for side in (results, expected))
    limit = LIMIT if who in (OURS, PORTABLE) and not case.coarse else COARSE_LIMIT
    found = {"error": _compared(results, expected, limit, "a call")}
    return found | ({"launches": min(launches)} if who == OURS else {})


def _median(gpu, call):
    """The seconds, and how far the batches lie apart. A slow call is timed once."""
    once = gpu.seconds(call, 1)
    if once > SECONDS:
        return once, None
    times = [gpu.seconds(call, max(int(SECONDS / BATCHES / once), 1)) for _ in range(BATCHES)]
    return statistics.median(times), max(times) / min(times) - 1


def _time(gpu, function, inputs):
    call = partial(function, *inputs)
    once, peak = gpu.one_call(call)  # This also fills the allocator's cache.
    seconds, spread = (once, None) if once > SLOW else _median(gpu, call)
    return {"call": seconds, "call_spread": spread, "peak": peak + sum(x.nbytes for x in inputs)}


def _copy_rate(gpu):
    source = torch.rand(COPIED // 4, device=gpu.device)
    return 2 * COPIED / _median(gpu, partial(torch.empty_like(source).copy_, source))[0]


def _replay(gpu, case, work, function, twin):
    """Replays on new inputs must match the eager calls of `twin`, which has the same state."""
    inputs = work.draw()
    replay, results = gpu.capture(partial(function, *inputs), warm=max(work.steps, 1))
    for _ in range(work.steps):
        twin(*inputs)
    for _ in range(work.steps + (1 if gpu.interpreted else 2)):
        for captured, fresh in zip(inputs, work.draw(), strict=True):
            captured.copy_(fresh)
        replay()
        _compared(results, twin(*inputs), COARSE_LIMIT if case.coarse else LIMIT, "a graph's replay")
    if gpu.interpreted:
        return {"replayed": True}
    seconds, spread = _median(gpu, replay)
    return {"replayed": True, "graph": seconds, "graph_spread": spread}
