"""Weights and batches from a real FetchPush run. It is trained on first use, and kept under runs/."""

from __future__ import annotations

from pathlib import Path

from workloads import ACTION, STANDING_STILL, Box, ready_batches

import minitensor as mt

FILE = Path(__file__).resolve().parent.parent / "runs" / "push-snapshot.safetensors"
SIZE = {"hidden": [256] * 3, "batch_size": 256}
# A plain critic, which is what the peers have, so none of the default preset's techniques.
RECIPE = {
    "preset": "reference",
    "steps": 400_000,
    "polyak": 0.9,
    "action_penalty": 0.05,
    "random_actions": 0.2,
    "random_steps": 10_000,
    "relative_goal": True,
}
NETWORKS = ("actor", "critic", "target_actor", "target_critic")


def train() -> None:
    settings = {"log_every": 10_000, "eval_episodes": 100, **RECIPE, **SIZE}
    with mt.rl.Trainer("FetchPush-v4", "ddpg", out=True, progress=True, **settings) as trainer:
        trainer.run_until(trainer.steps)
    agent = trainer.agent
    batches = {f"batch.{at}": part.numpy() for at, part in enumerate(ready_batches(agent))}
    success = {"success": mt.Tensor(trainer.metrics[-1]["eval_success"]).numpy()}
    FILE.parent.mkdir(exist_ok=True)
    mt.save(agent.state_dict() | batches | success, FILE)


def load() -> tuple[mt.rl.DDPG, list[mt.Tensor], float]:
    """An agent with the run's four networks, its batches, and its last success rate."""
    if not FILE.exists():
        train()
    saved = mt.load(FILE)
    batches = [mt.Tensor(saved[f"batch.{at}"]) for at in range(5)]
    penalty = RECIPE["action_penalty"]
    agent = mt.rl.DDPG(
        Box(batches[0].shape[-1]), Box(ACTION), action_penalty=penalty, **SIZE, **STANDING_STILL
    )
    for name in NETWORKS:
        network = getattr(agent, name)
        network.load_state_dict({key: saved[f"{name}.{key}"] for key in network.state_dict()})
    agent.reward_range[...] = saved["reward_range"]
    return agent, batches, float(saved["success"])


if __name__ == "__main__":
    train()
