"""Federated averaging (McMahan et al., 2017): robots train apart, and average their weights now and then.

    python examples/federated.py [--seed S]

Each robot is a pendulum with its own mass, length and wind. They share no steps. The averaged policy is
then compared with each robot's own, after as many steps of that robot, on pendulums that none has seen.
"""

from __future__ import annotations

import argparse
import contextlib
import functools

import gymnasium
import numpy as np

from minitensor import rl

# (mass, length, wind)
ROBOTS = [(0.7, 0.9, 0.8), (1.3, 0.8, -0.8), (0.7, 1.2, -0.8), (1.2, 1.1, 0.8)]
UNSEEN = [(0.8, 0.9, -0.5), (1.0, 1.0, 0.0), (1.2, 0.9, 0.5), (0.8, 1.1, 0.6), (1.1, 1.1, -0.6)]

SETTINGS = {"envs": 8, "rollout": 1024, "gamma": 0.97, "gae_lambda": 0.85, "critic_lr": 2e-3}
ROLLOUTS_BETWEEN_AVERAGES = 2
SHARED = ("actor.", "critic.", "input.", "returns.")  # the networks and normalisers; not the optimisers
EPISODES = 20  # on each unseen pendulum


class WindyPendulum(gymnasium.Wrapper):
    """The wind is a steady torque. The policy sees none of the three numbers."""

    def __init__(self, mass: float, length: float, wind: float) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.unwrapped.m = mass
        self.unwrapped.l = length
        self.acceleration = 3 * wind / (mass * length**2)

    def step(self, action: np.ndarray) -> tuple:
        self.unwrapped.state[1] += self.acceleration * self.unwrapped.dt
        return self.env.step(action)


def average_weights(agents: list[rl.Agent]) -> None:
    """These arrays are all that would cross the network."""
    states = [agent.state_dict() for agent in agents]
    mean = {
        name: np.mean([state[name] for state in states], axis=0).astype(array.dtype)
        for name, array in states[0].items()
        if name.startswith(SHARED)
    }
    for agent, state in zip(agents, states, strict=True):
        agent.load_state_dict(state | mean)


def train(steps: int, seed: int, is_federated: bool) -> list[rl.Policy]:
    with contextlib.ExitStack() as stack:
        trainers = []
        for number, physics in enumerate(ROBOTS):
            make = functools.partial(WindyPendulum, *physics)
            options = {**SETTINGS, "decay_steps": steps, "eval_episodes": 0, "workers": 0}
            own_seed = seed * len(ROBOTS) + number
            trainers.append(stack.enter_context(rl.Trainer(make, "ppo", steps, own_seed, **options)))
        agents = [trainer.agent for trainer in trainers]

        # An average makes sense only between networks that began alike.
        start = {name: array for name, array in agents[0].state_dict().items() if name.startswith(SHARED)}
        for agent in agents:
            agent.load_state_dict(agent.state_dict() | start)

        interval = ROLLOUTS_BETWEEN_AVERAGES * SETTINGS["rollout"]
        for step in range(interval, steps + interval, interval):
            for trainer in trainers:
                trainer.run_until(min(step, steps))
            if is_federated:
                average_weights(agents)
        return [trainer.policy() for trainer in trainers]


def unseen_return(policy: rl.Policy) -> float:
    """All the episodes run side by side, so the policy gets a batch."""
    makers = [functools.partial(WindyPendulum, *physics) for physics in UNSEEN for _ in range(EPISODES)]
    envs = gymnasium.vector.SyncVectorEnv(makers)
    observations, _ = envs.reset(seed=0)
    returns = np.zeros(len(makers))
    truncated = np.zeros(len(makers), bool)
    while not truncated.all():
        observations, rewards, _, truncated, _ = envs.step(policy(observations))
        returns += rewards
    return float(returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=81_920, help="of each robot")
    args = parser.parse_args()
    for physics, policy in zip(ROBOTS, train(args.steps, args.seed, is_federated=False), strict=True):
        print(f"robot {physics} alone: {unseen_return(policy):.0f}", flush=True)
    print(f"federated: {unseen_return(train(args.steps, args.seed, is_federated=True)[0]):.0f}")


if __name__ == "__main__":
    main()
