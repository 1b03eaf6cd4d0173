"""Short runs, and comparing what they leave."""

import csv
from pathlib import Path

import minitensor as mt
from minitensor import rl, state

BRIEF = {"steps": 200, "hidden": [8], "random_steps": 20, "batch_size": 8, "batches_per_draw": 7}
BRIEF |= {"update_every": 10, "log_every": 11, "eval_every": 60, "eval_episodes": 2}
FLAGS = [f"--set={name}={value}" for name, value in BRIEF.items()]


def timeless(folder):
    """All that a run leaves, but for its clocks."""
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    arrays = mt.load(Path(folder, "checkpoint.safetensors"))
    arrays = {name: array for name, array in arrays.items() if name != "metrics" and "seconds" not in name}
    return (
        [{name: cell for name, cell in row.items() if "seconds" not in name} for row in rows],
        arrays,
        Path(folder, "policy.safetensors").read_bytes(),
    )


def replayed_steps(folder, env):
    """What the replay buffer in a run's checkpoint holds, slot by slot, by the names of the fields."""
    schema = rl.Replay(env.observation_space, env.action_space, capacity=1).schema
    return schema.read(state.under("replay.steps", mt.load(Path(folder, "checkpoint.safetensors"))))


def train_in_pieces(env, **settings):
    """Stops at every row of metrics: inside episodes, and with batches drawn and not yet used."""
    pieces = 1
    while (
        rl.train(env, out="pieces", callback=lambda row: True, **settings).metrics[-1]["step"]
        < settings["steps"]
    ):
        pieces += 1
    return pieces
