import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

pytest.importorskip("mujoco")
import mujoco

from tests.oracles import motion as oracle
from trajops import MotionLibrary
from trajops.interop.mujoco import to_tracking, with_bodies

ARM = """<mujoco><worldbody><body name="base">{root}<geom size="0.1"/>
  <body name="upper" pos="0 0 1"><joint name="shoulder" axis="0 1 0"/><geom size="0.1"/>
    <body name="lower" pos="0.5 0 0"><joint name="elbow" {elbow}/><geom size="0.1"/></body>
</body></body></worldbody></mujoco>"""


def arm(root="<freejoint/>", elbow='axis="0 0 1"'):
    return mujoco.MjModel.from_xml_string(ARM.format(root=root, elbow=elbow))


def make_clips():
    return [
        {
            "root_pos": torch.randn(n, 3).double(),
            "root_quat_wxyz": normalize(torch.randn(n, 4).double()),
            "joint_pos": torch.randn(n, 2).double(),
        }
        for n in (5, 1, 3)
    ]


def assert_is_the_arm(library, clips):
    assert library.metadata["body_names"] == ["base", "upper", "lower"]
    for found, clip in zip(library, clips, strict=True):
        base = oracle.rotations_of(clip["root_quat_wxyz"].numpy(), "wxyz")
        upper = base * oracle.Rotation.from_euler("y", clip["joint_pos"][:, :1].numpy())
        lower = upper * oracle.Rotation.from_euler("z", clip["joint_pos"][:, 1:].numpy())
        steps = clip["root_pos"], base.apply([0, 0, 1]), upper.apply([0.5, 0, 0])
        np.testing.assert_allclose(found["body_pos_w"], np.stack(steps, 1).cumsum(1), atol=1e-12)
        for body, turn in enumerate((base, upper, lower)):
            assert oracle.rotations_of(found["body_quat_w"][:, body].numpy(), "wxyz").approx_equal(turn).all()


def as_gmr(clip):
    quat = clip["root_quat_wxyz"].roll(-1, 1)
    return {"root_pos": clip["root_pos"], "root_rot_xyzw": quat, "dof_pos": clip["joint_pos"]}


@pytest.mark.parametrize(
    ("change", "metadata"),
    [
        (dict, {}),
        (as_gmr, {}),
        (
            lambda clip: clip | {"joint_pos": clip["joint_pos"].flip(1)},
            {"joint_names": ["elbow", "shoulder"]},
        ),
        (lambda clip: {"joint_pos": torch.cat([*clip.values()], 1)}, {"joint_names": ["shoulder", "elbow"]}),
        (lambda clip: {"qpos": torch.cat([*clip.values()], 1)}, {}),
    ],
)
def test_bodies_follow_scipy(change, metadata):
    clips = make_clips()
    own = [{"take": name} for name in "abc"]
    library = MotionLibrary(
        [*map(change, clips)], fps=20, names=[*"abc"], metadata=metadata, clip_metadata=own
    )
    posed, tracking = with_bodies(library, arm()), to_tracking(library, arm())
    assert posed.kinds == library.kinds | {"body_quat_w": "wxyz"}
    assert tracking.metadata["joint_names"] == ["shoulder", "elbow"]
    for result in posed, tracking:
        assert_is_the_arm(result, clips)
        assert (result.names, result.fps, result.clip_metadata) == (library.names, 20, own)
    for found, clip in zip(tracking, clips, strict=True):
        np.testing.assert_allclose(found["joint_vel"], oracle.velocities(clip["joint_pos"].numpy(), 20))


def test_velocities_of_other_bodies_do_not_stay():
    clips = [clip | {"body_lin_vel_w": torch.ones(len(clip["root_pos"]), 7, 3)} for clip in make_clips()]
    first = with_bodies(MotionLibrary(clips, fps=20), arm())[0]
    np.testing.assert_allclose(first["body_lin_vel_w"], oracle.velocities(first["body_pos_w"].numpy(), 20))
    assert "body_ang_vel_w" not in first


def test_a_fixed_base_joints_that_wrap_and_a_ball_joint():
    library = MotionLibrary([{"dof": [[0, 3.1], [0, -3.1]]}], fps=1, angles=["dof"])
    tracking = to_tracking(library, arm(root=""))[0]
    assert tracking["body_pos_w"][0].tolist() == [[0, 0, 0], [0, 0, 1], [0.5, 0, 1]]
    assert tracking["joint_vel"][0].tolist() == pytest.approx([0, 2 * np.pi - 6.2], abs=1e-6)
    ball = arm(root="", elbow='type="ball"')
    library = MotionLibrary(
        [{"dof": [[0.0, 1, 0, 0, 0]]}], fps=1, metadata={"dof_names": ["elbow", "shoulder"]}
    )
    assert with_bodies(library, ball)[0]["body_quat_w"][0, 2].tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match="'elbow' is a ball or free joint"):
        to_tracking(library, ball)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda clip: clip | {"joint_pos": clip["root_pos"]}, {}, "has 3 joint columns, but the model has 2"),
        (lambda clip: {"joint_pos": clip["joint_pos"]}, {}, "need a field root_pos or"),
        (lambda clip: {"root_pos": clip["root_pos"]}, {}, "need a field joint_pos or"),
        (lambda clip: {"joint_pos": torch.ones(2, 9)}, {}, "columns 3 to 6 are no unit quaternion"),
        (dict, {"quaternions": {}}, "the order of 'root_quat_wxyz' is unknown"),
        (
            dict,
            {"metadata": {"joint_names": ["elbow", "hip"]}},
            r"they have \['hip'\], .* has \['shoulder'\]",
        ),
    ],
)
def test_clips_that_do_not_fit_the_model(change, options, message):
    with pytest.raises(ValueError, match=message):
        with_bodies(MotionLibrary([*map(change, make_clips())], fps=1, **options), arm())


def test_a_model_that_does_not_fit_the_clips():
    library = MotionLibrary(make_clips(), fps=1)
    with pytest.raises(ValueError, match="the model's first joint is no free joint"):
        with_bodies(library, arm(root=""))
    with pytest.raises(TypeError, match="model must be an MjModel"):
        with_bodies(library, "arm.xml")


def test_the_g1_has_the_bodies_that_protomotions_stored(data):
    model = mujoco.MjModel.from_xml_path(str(data / "robots/g1.xml"))
    found = with_bodies(
        MotionLibrary.load(data / "motion/g1/jumpjack.csv", source_fps=30, quat_order="wxyz"), model
    )[0]
    stored = MotionLibrary.load(data / "motion/formats/jumpjack.motion", quat_order="xyzw")[0]
    bodies = [body for body in range(33) if body not in (1, 24, 32)]
    ours, theirs = found["body_pos_w"], stored["rigid_body_pos"][:, bodies]
    torch.testing.assert_close(ours - ours[:, :1], theirs - theirs[:, :1], atol=2e-6, rtol=0)
    turns = oracle.rotations_of(stored["rigid_body_rot"][:, bodies].numpy(), "xyzw")
    assert oracle.rotations_of(found["body_quat_w"].numpy(), "wxyz").approx_equal(turns, atol=1e-5).all()
