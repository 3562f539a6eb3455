"""All that the benchmark asks of CUDA, and a stand-in that lets the rest run in Triton's interpreter."""

import gc
import os
import time
from contextlib import suppress

import torch


class Cuda:
    device, interpreted, compiler = torch.device("cuda"), False, "inductor"

    def describe(self):
        """The card's name, and its free memory in bytes."""
        if not torch.cuda.is_available():
            return None, 0
        versions = f"CUDA {torch.version.cuda}"
        with suppress(RuntimeError):  # A cuDNN that does not fit torch should fail its own rows alone.
            versions += f", cuDNN {torch.backends.cudnn.version()}"
        return f"{torch.cuda.get_device_name()} ({versions})", torch.cuda.mem_get_info()[0]

    def wait(self):
        """It raises after an illegal address, as does every later call of the process."""
        torch.cuda.synchronize()

    def release(self):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def seconds(self, call, count):
        """The mean of calls made back to back: the host's time or the GPU's, whichever is longer."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    def one_call(self, call):
        """Its seconds, and the most bytes that it holds."""
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return self.seconds(call, 1), torch.cuda.max_memory_allocated() - before

    def capture(self, call, warm):
        """After `warm` calls: the function that replays `call`, and the results that it overwrites."""
        gc.collect()  # What is left of an earlier backward pass would tie parameters to its stream.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # cuBLAS sets up each stream at first use, which a capture forbids.
            for _ in range(warm):
                call()
        with torch.cuda.graph(graph, stream=stream):
            results = call()
        return graph.replay, results


class Interpreter:
    """It has no clock, so that no figure of its own can pass for a GPU's."""

    device, interpreted, compiler = torch.device("cpu"), True, "eager"

    def describe(self):
        return "Triton's interpreter", float("inf")

    def wait(self):
        pass

    release = wait

    def capture(self, call, warm):
        results = []

        def replay():
            results[:] = call()

        for _ in range(warm):
            call()
        return replay, results


def present():
    return Interpreter() if os.environ.get("TRITON_INTERPRET") == "1" else Cuda()
