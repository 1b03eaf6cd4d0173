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
from minitensor.envs.episodes import Transition, first_observation, take_step
from minitensor.envs.make import AnyEnv

_METRES_PER_ACTION = 0.05
_DOWNWARDS = np.array([1.0, 0.0, 1.0, 0.0])  # added to the gripper's quaternion, which MuJoCo normalises
_FIELDS = "qpos", "qvel", "ctrl", "xpos", "xquat", "site_xpos", "site_xmat", "mocap_pos", "mocap_quat"
_FINGERS = ("robot0:r_gripper_finger_joint", "robot0:l_gripper_finger_joint")  # in the observation's order


def can_batch(env: Any) -> bool:
    """Whether it is a stock task that nobody watches, and a short trial gives the same bits as it does.

    The trial is for other versions of MuJoCo and gymnasium-robotics, which may step in another way.
    """
    stock = type(env.unwrapped).__module__.startswith("gymnasium_robotics.envs.fetch.")
    if not stock or env.spec.additional_wrappers or env.render_mode == "human":
        return False
    try:
        ours = FetchCopies(env, 1)
        ours.reset({0: 0})
        theirs = first_observation(env, 0)
        for action in np.random.default_rng(0).uniform(-1, 1, (5, 4)).astype(np.float32):
            (step,), theirs = ours.step([action]), take_step(env, theirs, action).next_observation
    except (AttributeError, KeyError):
        return False
    return all(np.array_equal(step.next_observation.get(key), part) for key, part in theirs.items())


class FetchCopies:
    seeds_each_episode = True

    def __init__(self, env: AnyEnv, count: int) -> None:
        self._limit = env.spec and env.spec.max_episode_steps
        self.observations: list[Any] = [None] * count
        self._stock = cast(Any, env.unwrapped)
        self._model = model = self._stock.model
        self._envs = [copy.copy(self._stock) for _ in range(count)]  # they share the model
        for twin in self._envs:
            twin.data = mujoco.MjData(model)
        self._datas = [twin.data for twin in self._envs]
        self._fields = {field: [getattr(data, field) for data in self._datas] for field in _FIELDS}  # views
        self._lengths = np.zeros(count, int)

        self._gripper = model.body("robot0:gripper_link").id
        self._finger_positions = np.concatenate([model.joint(name).qposadr for name in _FINGERS])
        self._finger_speeds = np.concatenate([model.joint(name).dofadr for name in _FINGERS])
        self._driven = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        self._sites = [model.site(name).id for name in ["robot0:grip", *["object0"] * self._stock.has_object]]
        self._jacobians = np.zeros((count, len(self._sites), 2, 3, model.nv))  # of position, then rotation

    def reset(self, seeds: Mapping[int, int]) -> None:
        for at, seed in seeds.items():
            self.observations[at], self._lengths[at] = first_observation(self._envs[at], seed), 0

    def step(self, actions: Sequence[Any]) -> list[Transition]:
        self._simulate(np.array(actions))
        self._lengths += 1
        stock, before, (observations, achieved) = self._stock, self.observations, self._observe()
        desired = np.array([env.goal for env in self._envs])
        rewards, successes = stock.compute_reward(achieved, desired, {}), stock._is_success(achieved, desired)
        self.observations = [
            {"observation": observation, "achieved_goal": reached, "desired_goal": goal}
            for observation, reached, goal in zip(observations, achieved, desired, strict=True)
        ]
        outcomes = zip(rewards.tolist(), self.observations, self._lengths.tolist(), successes, strict=True)
        return [
            Transition(
                before[at], actions[at], reward, seen, False, length == self._limit, {"is_success": won}
            )
            for at, (reward, seen, length, won) in enumerate(outcomes)
        ]

    def _gathered(self, field: str) -> Array:
        return np.array(self._fields[field])

    def _simulate(self, actions: Array) -> None:
        """Python is slow just after MuJoCo has filled the caches, so each part is done for all at once."""
        stock, model = self._stock, self._model
        actions = np.clip(actions, stock.action_space.low, stock.action_space.high)
        targets = {
            "mocap_pos": self._gathered("xpos")[:, self._gripper] + actions[:, :3] * _METRES_PER_ACTION,
            "mocap_quat": self._gathered("xquat")[:, self._gripper] + _DOWNWARDS,
            "ctrl": self._gathered("qpos")[:, self._driven] + (0 if stock.block_gripper else actions[:, 3:]),
        }
        for field, rows in targets.items():
            for view, row in zip(self._fields[field], rows, strict=True):
                view[...] = row
        for data in self._datas:
            mujoco.mj_step(model, data, stock.n_substeps)
        for data, qpos, jacobians in zip(self._datas, self._fields["qpos"], self._jacobians, strict=True):
            if stock.block_gripper:
                qpos[self._finger_positions] = 0
                mujoco.mj_kinematics(model, data)  # the parts of mj_forward that anything reads
                mujoco.mj_comPos(model, data)
            for at, site in enumerate(self._sites):
                mujoco.mj_jacSite(model, data, jacobians[at, 0], jacobians[at, 1], site)

    def _observe(self) -> tuple[Array, Array]:
        """The observations (count, 10 or 25) and the achieved goals (count, 3)."""
        dt, qpos, qvel = self._stock.dt, self._gathered("qpos"), self._gathered("qvel")
        places = self._gathered("site_xpos")[:, self._sites]
        speeds = (self._jacobians @ qvel[:, None, None, :, None])[..., 0] * dt  # (count, site, 2, 3)
        grip, grip_speed = places[:, 0], speeds[:, 0, 0]
        fingers, finger_speeds = qpos[:, self._finger_positions], qvel[:, self._finger_speeds] * dt
        if not self._stock.has_object:
            return np.hstack([grip, fingers, grip_speed, finger_speeds]), grip
        block, speed, spin = places[:, 1], speeds[:, 1, 0] - grip_speed, speeds[:, 1, 1]
        rotations = self._gathered("site_xmat")[:, self._sites[1]].reshape(-1, 3, 3)
        angles = mat2euler(rotations)
        parts = [grip, block, block - grip, fingers, angles, speed, spin, grip_speed, finger_speeds]
        return np.hstack(parts), block
