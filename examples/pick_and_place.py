"""A scripted policy for FetchPickAndPlace, to record demonstrations with. In this folder:

minitensor record pick_and_place:policy --env FetchPickAndPlace-v4 --episodes 100 --out demos
minitensor train FetchPickAndPlace-v4 --demos demos

It keeps no state, so that each action follows from its observation, which is all that a clone will see.
"""

from __future__ import annotations

import numpy as np

GAIN = 12  # an action of 1 moves the gripper's target by 5 cm
OPEN, CLOSE = 1.0, -1.0


def policy(seen: dict[str, np.ndarray]) -> np.ndarray:
    to_block, fingers = seen["observation"][6:9], seen["observation"][9:11].sum()
    aside = np.linalg.norm(to_block[:2])
    if np.linalg.norm(to_block) > 0.02:  # come down a funnel, so as not to push the block away
        move, grip = to_block + np.array([0, 0, min(2 * aside, 0.07)]), OPEN
    elif fingers > 0.055:  # the block is 5 cm wide
        move, grip = to_block, CLOSE
    else:
        move, grip = seen["desired_goal"] - seen["achieved_goal"], CLOSE
    return np.append((GAIN * move).clip(-1, 1), grip)


if __name__ == "__main__":
    import gymnasium
    import gymnasium_robotics

    gymnasium.register_envs(gymnasium_robotics)
    env, successes = gymnasium.make("FetchPickAndPlace-v4"), 0
    for seed in range(10):
        observation, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            observation, _, _, truncated, info = env.step(policy(observation))
        successes += int(info["is_success"])
    print(f"{successes} of 10 succeeded")
