"""Many copies of a Fetch task, stepped with little Python around MuJoCo.

The model, the resets and the rewards are gymnasium-robotics's own. Only the way from an action to the
simulator, and from the simulator to an observation, is written again, for all the copies at once.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, cast

import mujoco
import numpy as np
from gymnasium_robotics.utils.rotations import mat2euler

from minitensor.backends.dtypes import Array
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition, begin_episode, take_step
from minitensor.envs.make import AnyEnv

_METRES_PER_ACTION = 0.05
_DOWNWARDS = np.array([1.0, 0.0, 1.0, 0.0])  # added to the gripper's quaternion, which MuJoCo normalises
_FIELDS = "qpos", "qvel", "ctrl", "xpos", "xquat", "site_xpos", "site_xmat", "mocap_pos", "mocap_quat"
_FINGERS = ("robot0:r_gripper_finger_joint", "robot0:l_gripper_finger_joint")  # in the observation's order


def can_batch(env: Any) -> bool:
    """Whether it is a stock task with no window, and a short trial gives the same bits both ways.

    The trial is for other versions of MuJoCo and gymnasium-robotics, which may step in another way.
    """
    stock = type(env.unwrapped).__module__.startswith("gymnasium_robotics.envs.fetch.")
    if not stock or env.spec.additional_wrappers or env.render_mode == "human":
        return False
    try:
        batched = FetchCopies(env, 1)
        batched.reset({0: 0})
        expected = begin_episode(env, 0)[0]
        for action in np.random.default_rng(0).uniform(-1, 1, (5, 4)).astype(np.float32):
            batched.step([action])
            expected = take_step(env, expected, action).next_observation
    except (AttributeError, KeyError):
        return False
    (observation,) = batched.observations
    return all(np.array_equal(observation.get(key), part) for key, part in expected.items())


class FetchCopies(Copies):
    seeds_each_episode = True

    def __init__(self, env: AnyEnv, count: int) -> None:
        self._limit = env.spec and env.spec.max_episode_steps
        self._stock = cast(Any, env.unwrapped)
        self.observations: list[Any] = [None] * count
        self._lengths = np.zeros(count, int)

        # The copies share the model, and each has its own data.
        model = self._stock.model
        self._envs = [copy.copy(self._stock) for _ in range(count)]
        for one in self._envs:
            one.data = mujoco.MjData(model)
        self.envs: Sequence[Any] = [self._stock, *self._envs]
        self._datas = [one.data for one in self._envs]
        self._views = {field: [getattr(data, field) for data in self._datas] for field in _FIELDS}

        # Indices into MuJoCo's arrays.
        self._gripper = model.body("robot0:gripper_link").id
        self._finger_positions = np.concatenate([model.joint(name).qposadr for name in _FINGERS])
        self._finger_speeds = np.concatenate([model.joint(name).dofadr for name in _FINGERS])
        self._actuated = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        self._sites = [model.site("robot0:grip").id]
        if self._stock.has_object:
            self._sites.append(model.site("object0").id)
        self._jacobians = np.zeros((count, len(self._sites), 2, 3, model.nv))  # of position, then rotation

    def reset(self, seeds: Mapping[int, int]) -> None:
        for index, seed in seeds.items():
            self.observations[index], _ = begin_episode(self._envs[index], seed)
            self._lengths[index] = 0

    def step(self, actions: Sequence[Any]) -> list[Transition]:
        self._simulate(np.array(actions))
        self._lengths += 1
        observations, achieved = self._observe()
        desired = np.array([env.goal for env in self._envs])
        rewards = self._stock.compute_reward(achieved, desired, {}).tolist()
        successes = self._stock._is_success(achieved, desired)  # noqa: SLF001 - it has no public form

        steps = []
        for index, length in enumerate(self._lengths.tolist()):
            next_observation = {
                "observation": observations[index],
                "achieved_goal": achieved[index],
                "desired_goal": desired[index],
            }
            step = Transition(
                observation=self.observations[index],
                action=actions[index],
                reward=rewards[index],
                next_observation=next_observation,
                terminated=False,
                truncated=length == self._limit,
                info={"is_success": successes[index]},
            )
            steps.append(step)
        self.observations = [step.next_observation for step in steps]
        return steps

    def _gathered(self, field: str) -> Array:
        """One of MuJoCo's arrays, with a leading axis for the copies."""
        return np.array(self._views[field])

    def _simulate(self, actions: Array) -> None:
        """Python is slow just after MuJoCo has filled the caches, so each part is done for all at once."""
        stock = self._stock
        model = stock.model
        actions = np.clip(actions, stock.action_space.low, stock.action_space.high)
        opening = 0 if stock.block_gripper else actions[:, 3:]
        targets = {
            "mocap_pos": self._gathered("xpos")[:, self._gripper] + actions[:, :3] * _METRES_PER_ACTION,
            "mocap_quat": self._gathered("xquat")[:, self._gripper] + _DOWNWARDS,
            "ctrl": self._gathered("qpos")[:, self._actuated] + opening,
        }
        for field, rows in targets.items():
            for view, row in zip(self._views[field], rows, strict=True):
                view[...] = row
        for data in self._datas:
            mujoco.mj_step(model, data, stock.n_substeps)
        for data, qpos, jacobians in zip(self._datas, self._views["qpos"], self._jacobians, strict=True):
            if stock.block_gripper:
                qpos[self._finger_positions] = 0
                mujoco.mj_kinematics(model, data)  # the parts of mj_forward that anything reads
                mujoco.mj_comPos(model, data)
            for index, site in enumerate(self._sites):
                mujoco.mj_jacSite(model, data, jacobians[index, 0], jacobians[index, 1], site)

    def _observe(self) -> tuple[Array, Array]:
        """The observations (count, 10 or 25) and the achieved goals (count, 3)."""
        dt = self._stock.dt
        qvel = self._gathered("qvel")
        positions = self._gathered("site_xpos")[:, self._sites]
        velocities = (self._jacobians @ qvel[:, None, None, :, None])[..., 0] * dt  # (count, site, 2, 3)

        grip = positions[:, 0]
        grip_velocity = velocities[:, 0, 0]
        fingers = self._gathered("qpos")[:, self._finger_positions]
        finger_velocities = qvel[:, self._finger_speeds] * dt
        if not self._stock.has_object:
            return np.hstack([grip, fingers, grip_velocity, finger_velocities]), grip

        block = positions[:, 1]
        block_velocity = velocities[:, 1, 0] - grip_velocity
        block_spin = velocities[:, 1, 1]
        block_angles = mat2euler(self._gathered("site_xmat")[:, self._sites[1]].reshape(-1, 3, 3))
        pose = [grip, block, block - grip, fingers, block_angles]
        motion = [block_velocity, block_spin, grip_velocity, finger_velocities]
        return np.hstack([*pose, *motion]), block
