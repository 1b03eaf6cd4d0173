"""A MuJoCo task of your own, taken from its state to a camera: a hand slides over a desk to a ball.

python examples/camera_task.py --out runs/desk
"""

from __future__ import annotations

import argparse
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from minitensor.vision import CameraEnv, join, train_controller, train_vision

XML = """
<mujoco>
  <worldbody>
    <light directional="true" pos="0 0 2" dir="0 0.3 -1"/>
    <camera name="front" pos="0 -0.6 0.7" xyaxes="1 0 0  0 0.76 0.65"/>
    <camera name="side" pos="0.6 0 0.7" xyaxes="0 1 0  -0.76 0 0.65"/>
    <geom name="desk" type="plane" size="0.4 0.4 0.1" rgba="0.7 0.6 0.5 1"/>
    <body name="hand" pos="0 0 0.1">
      <joint name="x" type="slide" axis="1 0 0" range="-0.3 0.3" armature="0.5"/>
      <joint name="y" type="slide" axis="0 1 0" range="-0.3 0.3" armature="0.5"/>
      <geom type="box" size="0.03 0.03 0.02" rgba="0.1 0.3 0.9 1"/>
    </body>
    <body name="ball" mocap="true" pos="0 0 0.04">
      <geom type="sphere" size="0.035" rgba="0.9 0.1 0.1 1"/>
    </body>
  </worldbody>
  <actuator>
    <velocity joint="x" kv="40" ctrlrange="-1 1"/>
    <velocity joint="y" kv="40" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
"""
STEPS = 25  # in an episode
NEAR = 0.04  # metres


class Desk(gymnasium.Env[np.ndarray, np.ndarray]):
    """Its state is the step from the hand to the ball. All that a camera needs is `model` and `data`."""

    observation_space = spaces.Box(-1, 1, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:], self.data.mocap_pos[0, :2] = self.np_random.uniform(-0.2, 0.2, (2, 2))
        mujoco.mj_forward(self.model, self.data)
        self.steps = 0
        return self.to_ball(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, 20)
        self.steps += 1
        distance = float(np.linalg.norm(self.to_ball()))
        return self.to_ball(), -distance, False, self.steps == STEPS, {"is_success": distance < NEAR}

    def to_ball(self) -> np.ndarray:
        return self.data.mocap_pos[0, :2] - self.data.qpos


def teacher(to_ball: np.ndarray) -> np.ndarray:
    return (10 * to_ball).clip(-1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/desk", help="a new folder for the policy")
    args = parser.parse_args()
    with CameraEnv(Desk, camera="front", size=48) as env:
        vision = train_vision(env, ["ball", "hand"], teacher, frames=1500, updates=600, progress=True)
        controller = train_controller(
            env, ["ball", "hand"], teacher, steps=10_000, out=f"{args.out}/controller"
        )
    join(vision, controller, args.out)
    print(f"To score it, in this file's folder: minitensor eval {args.out} --env camera_task:Desk")


if __name__ == "__main__":
    main()
