"""A planar biped with the Unitree G1's legs, in MuJoCo.

A pose is MuJoCo's `qpos`: the hip's x and z, the torso's pitch, then the hip, knee and ankle of the left leg
and of the right. A state is a pose and its velocity. The robot faces +x, and positive angles turn z to x.
"""

import mujoco
import mujoco.rollout
import torch

FPS, SUBSTEPS = 30, 3
TORSO, THIGH, SHIN = 0.45, 0.337, 0.3
HEEL, TOE, SOLE = -0.05, 0.12, 0.053  # From the ankle: along the foot, and down to its underside.
FOOT_RADIUS = 0.015


def leg(side):
    axis = FOOT_RADIUS - SOLE
    return f"""
    <body name="{side}_thigh">
      <joint name="{side}_hip" range="-2.53 2.88"/>
      <inertial mass="4.572" pos="0.02 0 -0.16" diaginertia="0.075 0.075 0.01"/>
      <body name="{side}_shin" pos="0 0 {-THIGH}">
        <joint name="{side}_knee" range="-0.087 2.88"/>
        <inertial mass="1.932" pos="0 0 -0.12" diaginertia="0.011 0.011 0.001"/>
        <body name="{side}_foot" pos="0 0 {-SHIN}">
          <joint name="{side}_ankle" range="-0.873 0.524"/>
          <inertial mass="0.682" pos="0.023 0 -0.029" diaginertia="0.001 0.002 0.002"/>
          <geom type="capsule" size="{FOOT_RADIUS}" fromto="{HEEL} 0 {axis} {TOE} 0 {axis}" conaffinity="0"/>
        </body>
      </body>
    </body>"""


def motors(side):
    return f"""
    <position joint="{side}_hip" kp="200" kv="6" forcerange="-88 88"/>
    <position joint="{side}_knee" kp="200" kv="6" forcerange="-139 139"/>
    <position joint="{side}_ankle" kp="100" kv="3" forcerange="-50 50"/>"""


# The torso stands for the pelvis, the trunk and the arms. No motor acts on its three joints.
MODEL = mujoco.MjModel.from_xml_string(f"""
<mujoco>
  <compiler angle="radian"/>
  <option timestep="{1 / (FPS * SUBSTEPS)}" integrator="implicitfast"/>
  <default><joint axis="0 1 0" armature="0.025"/></default>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body name="torso">
      <joint type="slide" axis="1 0 0" armature="0"/>
      <joint type="slide" axis="0 0 1" armature="0"/>
      <joint armature="0"/>
      <inertial mass="18.969" pos="0 0 0.24" diaginertia="0.49 0.49 0.2"/>
      {leg("left")}{leg("right")}
    </body>
  </worldbody>
  <actuator>{motors("left")}{motors("right")}</actuator>
</mujoco>""")
DATA = mujoco.MjData(MODEL)


def simulate(state, targets):
    """The states `[B, 18]` one frame later, with the PD motors pulling to the joint angles `[B, 6]`."""
    timed = torch.nn.functional.pad(state, (1, 0))  # MuJoCo's state begins with the time.
    states, _ = mujoco.rollout.rollout(MODEL, DATA, timed.numpy(), targets[:, None].numpy(), nstep=SUBSTEPS)
    return torch.from_numpy(states[:, -1, 1:]).float()


def legs(pose):
    """x and z of each leg's knee, ankle, heel and toe, from the hip: `[..., 2 legs, 4, 2]`."""
    angles = pose[..., 2, None, None] + pose[..., 3:9].unflatten(-1, (2, 3)).cumsum(-1)
    sin, cos = angles.sin(), angles.cos()
    down, forward = torch.stack([-sin, -cos], -1), torch.stack([cos, -sin], -1)
    knee = THIGH * down[..., 0, :]
    ankle = knee + SHIN * down[..., 1, :]
    sole, along = ankle + SOLE * down[..., 2, :], forward[..., 2, :]
    return torch.stack([knee, ankle, sole + HEEL * along, sole + TOE * along], -2)


def clearance(pose):
    """The height of the lowest heel or toe."""
    return pose[..., 1] + legs(pose)[..., 2:, 1].amin((-2, -1))
