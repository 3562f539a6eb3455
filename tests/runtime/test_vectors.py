import numpy as np
import pytest

pytest.importorskip("numba")
from tests.runtime import kernels
from trajops._runtime.backend import BackendError

pytestmark = [pytest.mark.contract, pytest.mark.parametrize("dtype", [np.float32, np.float64])]


def test_arithmetic_matches_numpy(dtype):
    # Odd sixteenths: every product is exact, fused or not.
    a, b = ((2 * np.random.default_rng(0).integers(-30, 30, (2, 64)) + 1) / 16).astype(dtype)
    a[3] = np.nan
    out = np.empty((5, 64), dtype)
    kernels.arithmetic(a, b, out)
    chosen = np.where((a < b) & (a < 0) | np.isnan(a), np.sqrt(abs(b)), 7)
    expected = [a + (2 * b - 1), (a * b + 0.5) / -b, chosen, np.maximum(0, a), np.fmin(a, b)]
    np.testing.assert_array_equal(out, expected)


def test_powers_of_two_are_right_to_the_last_places(dtype):
    t = np.random.default_rng(0).uniform(-120, 120, 4096).astype(dtype)
    t[:3] = 0, 1, -7
    out = np.empty((3, t.size), dtype)
    kernels.powers_of_two(t, out)
    np.testing.assert_allclose(out[0], np.exp2(t.astype(np.longdouble)), rtol=1.5 * np.finfo(dtype).eps)
    assert out[0, :3].tolist() == [1, 2, 2**-7]
    mantissa, exponent = np.frexp(out[0])
    np.testing.assert_array_equal(out[1:], [exponent - 1, 2 * mantissa])


def test_a_power_far_below_the_range_is_zero(dtype):
    out = np.empty((3, 16), dtype)
    kernels.powers_of_two(-np.logspace(4, 30, 16, dtype=dtype), out)
    assert not out[0].any()


def test_rescaling_is_exact_until_it_underflows(dtype):
    random = np.random.default_rng(0)
    steps = np.concatenate([np.arange(2032), np.logspace(4, 37, 16)])
    a = np.exp2(random.uniform(-17, 70, steps.size)).astype(dtype)
    out = np.empty_like(a)
    kernels.scale_down(a, (steps + random.uniform(-0.4, 0.4, steps.size)).astype(dtype), out)
    exact = np.ldexp(a, -np.minimum(steps, 9999).astype(int))
    normal = steps < -np.finfo(dtype).minexp - 17
    np.testing.assert_array_equal(out[normal], exact[normal])
    assert ((out >= 0) & (out <= exact + np.finfo(dtype).tiny)).all()


@pytest.mark.parametrize("size", [0, 1, 15, 16, 37])
def test_partial_vectors_stop_at_the_end(dtype, size):
    source, out = np.arange(64, dtype=dtype), np.full(64, -1, dtype)
    assert kernels.copy_and_sum(source[:size], out[:size]) == (size * (size - 1) / 2, False)
    assert out.tolist() == [*range(size), *[-1] * (64 - size)]


def test_gather_and_scatter_leave_masked_lanes_alone(dtype):
    indices = np.full(16, -(10**12))
    indices[[2, 9]] = 4, 0
    out = np.zeros(6, dtype)
    kernels.move(np.arange(1, 6, dtype=dtype), indices, out)
    assert out.tolist() == [0, 1, 0, 0, 0, 5]


def test_an_array_that_is_not_contiguous_cannot_become_a_span(dtype):
    array = np.arange(6, dtype=dtype)
    assert kernels.second_element(kernels.Fields(array)) == 1
    for other in (array[::2], array.reshape(2, 3).T):
        with pytest.raises(BackendError) as raised:
            kernels.second_element(kernels.Fields(other))
        assert "needs a C-contiguous array" in str(raised.value.__cause__)
