"""Ops whose jobs and results hold lists of tensors."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from trajops._runtime.ops import define_op


class Job(NamedTuple):
    scale: Tensor
    fields: list[Tensor]


scale_each = define_op(
    "test_scale_each",
    Job,
    results=list[Tensor],
    bodies={"torch": lambda job: [job.scale * field for field in job.fields]},
    fake=lambda job: [field.new_empty(field.shape) for field in job.fields],
)


def double(*fields):
    return scale_each(Job(torch.tensor(2.0), list(fields)))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_opcheck(count):
    arguments = torch.tensor(2.0), [torch.randn(size) for size in range(count)], "torch"
    assert set(torch.library.opcheck(torch.ops.trajops.test_scale_each, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_a_compiled_call_gives_each_result():
    compiled = torch.compile(double, fullgraph=True, backend="aot_eager")
    assert [x.tolist() for x in compiled(torch.ones(1), torch.arange(2.0))] == [[2], [0, 2]]


def test_a_derivative_of_any_tensor_in_the_list_is_refused():
    plain, tracked = torch.ones(1), torch.ones(2, requires_grad=True)
    _, result = make_fx(double)(plain, tracked.detach())(plain, tracked)
    assert result.tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match="test_scale_each has no derivative"):
        result.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        double(plain, forward_ad.make_dual(torch.ones(2), torch.ones(2)))
