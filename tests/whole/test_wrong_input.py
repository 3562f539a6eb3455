"""Wrong input to any op gets a clear error, or the same result from the kernels as from plain torch.

`make test-bounds` runs this file with every access of every kernel checked against its array.
"""

import dis
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trajops
from tests.whole import calls

RAISE = dis.opmap["RAISE_VARARGS"]
NOT_TENSORS = [
    None,
    "3",
    -1,
    0,
    1,
    2,
    17,
    2.5,
    -0.5,
    math.nan,
    math.inf,
    True,
    [],
    [1, [2]],
    [0, -1],
    {"a": 1},
]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.complex64]


def with_one(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[tensor.numel() // 2] = torch.tensor(value).to(tensor.dtype)
        return tensor

    return change


SPOILERS = {
    "first short": lambda t: t[1:],
    "first long": lambda t: torch.cat([t, t[:1]]),
    "first of one": lambda t: t[:1],
    "first empty": lambda t: t[:0],
    "last short": lambda t: t[..., 1:],
    "last long": lambda t: torch.cat([t, t], -1),
    "last of one": lambda t: t[..., :1],
    "last empty": lambda t: t[..., :0],
    "axis before": lambda t: t[None],
    "axis after": lambda t: t[..., None],
    "axis fewer": lambda t: t[0],
    "scalar": lambda t: t.flatten()[0],
    "transposed": lambda t: t.transpose(0, -1),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t[:1].expand_as(t),
    "array": lambda t: t.numpy()[::-1],
    "list": lambda t: t.tolist(),
    **{f"holds {value}": with_one(value) for value in (-1, 0, 100, -(2**62))},
    **{str(dtype): lambda t, dtype=dtype: t.to(dtype) for dtype in DTYPES},
}
FLOAT_SPOILERS = {f"holds {value}": with_one(value) for value in (math.nan, math.inf)}


def spoilers_of(value):
    replacements = {repr(other): lambda _, other=other: other for other in NOT_TENSORS}
    if not isinstance(value, torch.Tensor):
        return replacements | {"tensor": lambda _: torch.ones(2)}
    return replacements | SPOILERS | (FLOAT_SPOILERS if value.is_floating_point() else {})


def raised_on_purpose(error):
    """By a `raise` in this package, and not by torch or Python on its behalf."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    ours = last.tb_frame.f_globals["__name__"].startswith("trajops.")
    return ours and last.tb_frame.f_code.co_code[last.tb_lasti] == RAISE


def outcome(function, arguments, backend):
    with trajops.use_backend(backend):
        try:
            return function(**arguments)
        except (ValueError, TypeError) as error:
            if not raised_on_purpose(error):
                raise
            return type(error)


def check(function, arguments):
    portable, fast = (outcome(function, arguments, backend) for backend in ("torch", "auto"))
    if isinstance(portable, type) or isinstance(fast, type):
        assert portable == fast
    else:
        if any(isinstance(value, torch.Tensor) and value.isinf().any() for value in arguments.values()):
            # Where inf meets a saturated gate or another inf, the order of the arithmetic decides on NaN.
            fast = [torch.where(b.isnan(), b, a) for a, b in zip(fast, portable, strict=True)]
        rough = any(result.dtype == torch.bfloat16 for result in fast)
        tolerance = 2e-2 if rough else 1e-4
        torch.testing.assert_close(fast, portable, equal_nan=True, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", calls.NAMES)
def test_each_argument_spoiled_in_each_way(name):
    function, arguments = calls.build()[name]
    faults = []
    for key, value in arguments.items():
        for label, spoil in spoilers_of(value).items():
            try:
                check(function, arguments | {key: spoil(value)})
            except Exception as error:
                faults.append(f"{key} {label}: {type(error).__name__}: {' '.join(str(error).split())[:150]}")
    assert not faults, "\n".join(faults)


@pytest.mark.slow
@pytest.mark.parametrize("name", calls.NAMES)
@settings(max_examples=30)
@given(data=st.data())
def test_several_arguments_spoiled_alike(name, data):
    """Faults that agree with each other get past the checks of one argument against another."""
    function, arguments = calls.build()[name]
    tensors = [key for key, value in arguments.items() if isinstance(value, torch.Tensor)]
    spared = data.draw(st.sets(st.sampled_from(tensors), max_size=2))
    spoil = SPOILERS[data.draw(st.sampled_from(sorted(SPOILERS)))]
    check(function, arguments | {key: spoil(arguments[key]) for key in tensors if key not in spared})


@pytest.mark.parametrize("name", calls.NAMES)
def test_hidden_values_of_a_masked_array_are_never_read_as_data(name):
    function, arguments = calls.build()[name]
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            masked = np.ma.masked_array(value.detach().numpy(), mask=True)
            with trajops.use_backend("torch"), pytest.raises((ValueError, TypeError), match=r"masked|tensor"):
                function(**arguments | {key: masked})
