import pytest
import torch

from tests.gpu_build import build

pytest.importorskip("triton")
from tests.runtime import gpu_kernels


@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_launch_covers_its_input_in_full_precision(count):
    x = torch.randn(count, dtype=torch.float64, device="cuda" if torch.cuda.is_available() else "cpu")
    assert torch.equal(gpu_kernels.scale(x, 0.1), x * 0.1)


@pytest.mark.slow
def test_no_size_compiles_a_second_variant():
    (variant,) = build(gpu_kernels.launches)
    assert (variant.name, variant.launches, variant.spilled_bytes) == ("_scale", 4, 0)
