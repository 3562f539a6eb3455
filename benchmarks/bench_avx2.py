"""The alignment benchmarks' main tables again, with AVX-512 turned off."""

import os
import platform
import subprocess
import sys

FEATURES = "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt,+f16c"

if __name__ == "__main__" and platform.machine() in ("x86_64", "AMD64"):
    environment = os.environ | {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": FEATURES,
        "TRAJOPS_HEADLINES": "",
    }
    for module, *parts in ("bench_align", "headline"), ("bench_mining", "all_pairs"):
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *parts], env=environment, check=True)
