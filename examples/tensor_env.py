"""An environment of your own in Tensor code, so that hundreds of copies step inside the recorded program.

    python examples/tensor_env.py
    cd examples && minitensor train tensor_env:Docking --algo ppo --set envs=256

A craft in one dimension must come to rest at the origin, against gusts.
"""

from __future__ import annotations

from gymnasium.spaces import Box

import minitensor as mt
from minitensor.tasks import State, TensorEnv


class Docking(TensorEnv):
    observation_space, action_space = Box(-3, 3, (2,)), Box(-1, 1, (1,))
    max_episode_steps = 100

    def start(self, count: int) -> State:
        return 4 * mt.rand(count) - 2, mt.zeros(count)  # position and speed, with a row for each copy

    def advance(self, state: State, action: mt.Tensor) -> tuple[State, mt.Tensor, mt.Tensor]:
        position, speed = state
        speed = (speed + 0.1 * action[:, 0] + 0.01 * mt.randn(len(speed))).clip(-1, 1)
        position = (position + 0.1 * speed).clip(-3, 3)
        docked = self.success((position, speed))
        reward = mt.where(docked, 1.0, -0.1 * abs(position))  # no `if`: each copy takes its own branch
        return (position, speed), reward, docked

    def observe(self, state: State) -> mt.Tensor:
        return mt.stack(state, axis=1)

    def success(self, state: State) -> mt.Tensor:
        position, speed = state
        return (abs(position) < 0.1) & (abs(speed) < 0.1)


if __name__ == "__main__":
    run = mt.rl.train(Docking, "ppo", steps=150_000, envs=64, epochs=4, eval_every=0, eval_episodes=50)
    last = run.metrics[-1]
    print(f"docked {last['eval_success']:.0%} of the time, after {last['seconds']:.1f} s of training")
