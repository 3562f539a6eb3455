import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.oracles import motion as oracle
from trajops import relative_poses


def poses(*shape, dtype=torch.float64):
    return torch.randn(*shape, 3, dtype=dtype), normalize(torch.randn(*shape, 4, dtype=dtype), dim=-1)


def assert_follows_oracle(bodies, origins, tolerance, function=relative_poses, **options):
    pos, quat = function(*bodies, *origins, **options)
    assert (pos.shape, quat.shape, pos.dtype) == (bodies[0].shape, bodies[1].shape, bodies[0].dtype)
    for index in np.ndindex(origins[0].shape[:-1]):
        given = [x[index].double().reshape(-1, x.shape[-1]).numpy() for x in (*bodies, *origins)]
        expected_pos, expected_quat = oracle.relative_poses(*given, **options)
        found = quat[index].double().reshape(-1, 4).numpy()
        signs = np.sign((found * expected_quat).sum(-1, keepdims=True))
        np.testing.assert_allclose(pos[index].double().reshape(-1, 3), expected_pos, atol=5 * tolerance)
        np.testing.assert_allclose(found * signs, expected_quat, atol=tolerance)


@pytest.mark.contract
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
@pytest.mark.parametrize(("heading_only", "up"), [(True, "z"), (True, "y"), (False, "x")])
def test_follows_scipy(backend, dtype, tolerance, order, heading_only, up):
    for shape, axes in ((7, 3, 11), 1), ((4, 3, 5), 2), ((9,), 1), ((37,), 0), ((), 0):
        bodies, origins = poses(*shape, dtype=dtype), poses(*shape[:axes], dtype=dtype)
        assert_follows_oracle(bodies, origins, tolerance, order=order, heading_only=heading_only, up=up)


def test_origins_whose_bodies_span_tasks(backend, threads):
    threads(2)
    assert_follows_oracle(poses(13, 5001), poses(13), 1e-13, order="wxyz")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once(backend, dtype):
    given = [x.to(dtype) for x in (*poses(5, 6), *poses(5))]
    exact = relative_poses(*(x.float() for x in given), order="wxyz")
    torch.testing.assert_close(relative_poses(*given, order="wxyz"), [x.to(dtype) for x in exact])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_vertical_x_axis_has_no_heading(backend, dtype):
    turns = [[yaw, pitch] for yaw in range(-180, 181, 15) for pitch in (90, -90)]
    origin_quat = torch.tensor(oracle.Rotation.from_euler("ZY", turns, degrees=True).as_quat(), dtype=dtype)
    pos, quat = poses(len(turns), 3, dtype=dtype)
    result = relative_poses(pos, quat, torch.zeros_like(pos[:, 0]), origin_quat, order="xyzw")
    torch.testing.assert_close(result, (pos, quat), rtol=0, atol=0)


def test_facing_backwards_and_the_origins_sign_and_length(backend):
    pos, quat = poses(4)
    for angle in math.pi, math.pi - 1e-9, 1e-9 - math.pi:
        origin = torch.tensor([math.cos(angle / 2), 0, 0, math.sin(angle / 2)], dtype=torch.float64)
        result = relative_poses(pos, quat, pos[0], origin, order="wxyz")
        assert_follows_oracle((pos, quat), (pos[0], origin), 1e-13, order="wxyz")
        torch.testing.assert_close(relative_poses(pos, quat, pos[0], -2 * origin, order="wxyz"), result)


@pytest.mark.parametrize("heading_only", [True, False])
def test_an_origin_that_is_no_rotation_gives_nan_to_its_bodies_alone(backend, heading_only):
    origin_pos, origin_quat = poses(3)
    origin_quat[0], origin_quat[2, 1] = 0, math.nan
    for result in relative_poses(
        *poses(3, 5), origin_pos, origin_quat, order="wxyz", heading_only=heading_only
    ):
        assert result.isnan().all(2).all(1).tolist() == [True, False, True]
        assert result[1].isfinite().all()


def test_other_forms_of_the_arguments(backend):
    pos, quat = poses(4, 3, 5)
    expected = relative_poses(pos, quat, pos[:, 0, 0].clone(), quat[:, 0, 0].clone(), order="wxyz")
    torch.testing.assert_close(
        relative_poses(pos, quat, pos[:, :1, :1], quat[:, :1, :1], order="wxyz"), expected
    )
    alone, none = relative_poses(pos, None, pos[:, 0, 0], quat[:, 0, 0], order="wxyz")
    assert torch.equal(alone, expected[0])
    assert none is None
    shared = relative_poses(pos, quat, pos[:1, :, 0], quat[:1, :, 0], order="wxyz")
    torch.testing.assert_close(
        shared[0][2], relative_poses(pos[2], None, pos[0, :, 0], quat[0, :, 0], order="wxyz")[0]
    )
    assert (
        relative_poses(pos.float(), quat, *poses(4, dtype=torch.float32), order="wxyz")[0].dtype
        == torch.float64
    )
    for shape in (0, 5), (4, 0):
        assert relative_poses(*poses(*shape), *poses(shape[0]), order="wxyz")[1].shape == (*shape, 4)


@pytest.mark.parametrize(("heading_only", "up"), [(True, "z"), (True, "y"), (False, "z")])
def test_derivatives(heading_only, up):
    given = [x.requires_grad_() for x in (*poses(4, 2), *poses(4))]
    given[3].data[0] = torch.tensor([1.0, 0, 0, 0])

    def function(*tensors):
        return relative_poses(*tensors, order="wxyz", heading_only=heading_only, up=up)

    assert torch.autograd.gradcheck(function, given, check_forward_ad=True)


def test_the_gradient_is_finite_where_the_x_axis_is_vertical():
    origin = torch.tensor([1.0, 0, 1, 0], requires_grad=True)
    relative_poses(torch.ones(3), None, torch.zeros(3), origin, order="wxyz")[0].sum().backward()
    assert origin.grad.isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": "zyxw"}, "order must be one of"),
        ({"up": "x"}, "up must be 'y' or 'z'"),
        ({"pos": torch.ones(4, 5, 2)}, r"pos must have shape \[..., 3\]"),
        ({"quat": torch.ones(4, 4)}, r"quat must have shape \[4, 5, 4\] to go with pos"),
        ({"origin_quat": torch.ones(5, 4)}, r"origin_quat must have shape \[4, 4\]"),
        ({"origin_pos": torch.ones(5, 3), "origin_quat": torch.ones(5, 4)}, "must be the first axes of pos"),
        ({"origin_pos": torch.ones(4, 5, 1, 3), "origin_quat": torch.ones(4, 5, 1, 4)}, "first axes of pos"),
    ],
)
def test_wrong_arguments(change, message):
    arguments = dict(
        zip(("pos", "quat", "origin_pos", "origin_quat"), (*poses(4, 5), *poses(4)), strict=True)
    )
    with pytest.raises(ValueError, match=message):
        relative_poses(**arguments | {"order": "wxyz"} | change)
