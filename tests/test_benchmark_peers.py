"""A benchmark is fair only if every side does the same work."""

import importlib.util

import pytest

from tests.conftest import needs
from tests.processes import ROOT, python

SAC_UPDATES = """
import functools, itertools, jax, minitensor as mt, numpy as np, sac_peers, torch, workloads
from minitensor.rl.algorithms import sac

rates = {"actor_lr": 1e-3, "critic_lr": 1e-3, "temperature_lr": 1e-3}
workloads.STANDING_STILL |= rates
batches = sac_peers.agent_and_batches(16, 8)[1]
agent = workloads.filled_agent(16, 8, 1, 2, mt.rl.SAC, activation="elu", layer_norm=True)
arrays = sac_peers.with_noise(batches)

noises = mt.zeros((2, 8, workloads.ACTION))  # ours takes the peers' noise
draws = itertools.cycle(noises)
sac.randn = lambda *shape, dtype: next(draws)
ours = mt.zeros(2)
update = workloads.agent_update(agent, batches, ours)
state, in_torch = sac_peers.jax_state(agent), sac_peers.TorchSAC(agent)
jax_step = jax.jit(functools.partial(sac_peers.jax_step, agent.settings))
for turn in range(10):
    batch = [part[turn] for part in arrays]
    noises[...] = np.stack(batch[-2:])
    update(1)
    state, losses = jax_step(state, batch)
    np.testing.assert_allclose(ours, losses, atol=1e-4)
    losses = in_torch.update(*map(torch.from_numpy, batch))
    np.testing.assert_allclose(ours, [loss.item() for loss in losses], atol=1e-4)
for log_temperature in state[0][2], in_torch.log_temperature.item():
    np.testing.assert_allclose(agent.log_temperature, log_temperature, atol=1e-5)
"""


@pytest.mark.slow
def test_the_sac_peers_make_our_updates():
    needs(importlib.util.find_spec("jax") and importlib.util.find_spec("torch"), "JAX and PyTorch")
    result = python("-c", SAC_UPDATES, cwd=ROOT / "benchmarks")  # JAX's threads would trouble tests that fork
    assert result.returncode == 0, result.stderr
