"""Exported policies, run by onnxruntime and by a C compiler, against `load_policy`."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import minitensor as mt
from minitensor.policy.export.standalone import with_int8_weights
from minitensor.runs.settings_file import write_settings
from tests.conftest import needs

HOSTILE = '*/ "x"\n#error ??/\\ é $name'
GOAL = spaces.Box(90, 110, (3,))
CASES = {
    "plain": (spaces.Box(-50, 50, (5,)), spaces.Box(np.float32([0, -1]), np.float32([10, 3])), {}),
    "goals": (
        spaces.Dict(observation=spaces.Box(-1, 1, (2, 2)), achieved_goal=GOAL, desired_goal=GOAL),
        spaces.Box(-1, 1, (2, 3)),
        {"layer_norm": True, "input_clip": 1.5},
    ),
    "odd": (
        spaces.Dict(
            {
                HOSTILE: spaces.Discrete(3, start=-1),
                "action": spaces.MultiDiscrete([2, 4]),
                "a b": spaces.Box(0, 1, ()),
                "a-b": spaces.Tuple([spaces.MultiBinary(2)]),
                "achieved_goal": GOAL,
                "desired_goal": GOAL,
            }
        ),
        spaces.Box(-20, 20, (2,), np.int32),
        {
            "relative_goal": False,
            "actor": lambda i, o: mt.Sequential(
                mt.Linear(i, 3), mt.Tanh(), mt.MLP([3, 40, o], "relu", "tanh")
            ),
        },
    ),
    "sac": (GOAL, spaces.Box(-2, 2, (2,)), {"agent": mt.rl.SAC}),
    "rainbow": (GOAL, spaces.Discrete(4, start=-1), {"agent": mt.rl.Rainbow, "lr": 1e-5}),
    "gaussian": (GOAL, spaces.Box(-2, 2, (2,)), {"agent": mt.rl.PPO, "rollout": 20}),
    "scalars": (spaces.Discrete(9, start=4), spaces.Box(-3, 1, ()), {}),
    "switches": (spaces.MultiDiscrete([3] * 40), spaces.MultiBinary(3), {"agent": mt.rl.PPO, "rollout": 20}),
    "choices": (GOAL, spaces.MultiDiscrete([[2, 5]], start=[[7, 0]]), {"agent": mt.rl.PPO, "rollout": 20}),
}


@pytest.fixture(params=CASES)
def case(request, cli):
    """A saved policy, and raw observations for it."""
    observation_space, action_space, settings = CASES[request.param]
    settings = (
        {"hidden": [17, 9], "batch_size": 4} | ({} if "lr" in settings else {"actor_lr": 0.03}) | settings
    )
    agent = settings.pop("agent", mt.rl.DDPG)(observation_space, action_space, **settings)
    observation_space.seed(0), action_space.seed(0)
    observations = [observation_space.sample() for _ in range(40)]
    for observation in observations[:20]:
        agent.observe(observation, action_space.sample(), -1, observation, False)
    for _ in range(3):
        agent.update()
    if isinstance(agent, mt.rl.DQN):  # or one action would be the best everywhere
        for name, parameter in agent.critic.named_parameters():
            parameter *= "bias" not in name
    agent.policy().save("policy.safetensors")
    write_settings(Path(), {"env_id": HOSTILE})
    return mt.load_policy("policy.safetensors"), observations


def export(cli, policy, int8, *flags):
    status, _, errors = cli("export", ".", *flags, *["--int8", "--episodes", "0"] * int8)
    assert status == 0, errors
    return with_int8_weights(policy) if int8 else policy


@pytest.mark.parametrize("int8", [False, True])
def test_onnx(cli, case, int8):
    policy, observations = export(cli, case[0], int8, "--format", "onnx"), case[1]
    session, leaves = onnxruntime.InferenceSession("policy.onnx"), policy.observations.leaves
    feed = {
        port.name: np.array(
            [leaf.find(seen) for seen in observations], np.int64 if leaf.categories else np.float32
        )
        for port, leaf in zip(session.get_inputs(), leaves, strict=True)
    }
    expected = np.array([policy(seen) for seen in observations])
    assert expected.std(axis=0).max() > 0.01
    np.testing.assert_allclose(session.run(["action"], feed)[0], expected, atol=3e-5)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.slow
def test_c(cli, case, int8):
    needs(shutil.which("gcc") and shutil.which("g++"), "gcc and g++")
    policy, observations = export(cli, case[0], int8, "--format", "c", "--out", "2 arm*.h"), case[1]
    Path("2 arm*.h").rename("arm.h")
    Path("use.c").write_text(
        '#include "arm.h"\n#include "arm.h"\nint act(float *x, float *y) { return policy_2_arm_act(x, y); }\n'
    )
    strict = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Werror", "-O2"]
    alone = ["-ffreestanding", "-nostdinc", "-nostdlib", "-fno-stack-protector", "-Wl,--no-undefined"]
    subprocess.run(
        ["gcc", "-std=c99", *strict, *alone, "-shared", "-fPIC", "use.c", "-o", "use.so"], check=True
    )
    subprocess.run(["g++", *strict, "-fsyntax-only", "-x", "c++", "use.c"], check=True)
    library = ctypes.CDLL(str(Path("use.so").resolve()))
    places = [int(at) for at in re.findall(r"#define \w+_AT_\w+ (\d+)", Path("arm.h").read_text())]
    for seen in observations:
        parts = [leaf.find(seen).ravel() for leaf in policy.observations.leaves]
        assert places == np.cumsum([0, *map(len, parts)])[:-1].tolist()
        x, y = np.concatenate(parts).astype(np.float32), np.zeros(policy.actions.width, np.float32)
        assert library.act(x.ctypes, y.ctypes) == 0
        np.testing.assert_allclose(y, policy(seen).ravel(), atol=3e-5)
    x[-1], y[:] = np.nan, 7
    assert (library.act(x.ctypes, y.ctypes), set(y)) == (1, {7})


def test_a_whole_action_half_way_between_two_is_rounded_as_the_policy_does(cli):
    bounds = spaces.Box(np.array([0, 1, -1, -2]), np.array([1, 2, 0, -1]), dtype=np.int64)
    agent = mt.rl.DDPG(GOAL, bounds, hidden=[4])
    for parameter in agent.acting_actor.parameters():
        parameter[...] = 0
    agent.policy().save("policy.safetensors")
    policy = export(cli, agent.policy(), False, "--format", "onnx")
    batch = np.full((1, 3), 100, np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": batch})
    assert actions.tolist() == policy(batch).tolist() == [[0, 2, 0, -2]]


@pytest.mark.slow
def test_int8_reports_size_and_success_before_and_after(cli):
    cli("train", "tests.toy_envs:Point", "--steps", "4000", "--out", "run")
    out = cli("export", "run", "--format", "onnx", "--int8", "--episodes", "20")[1]
    (before, after) = re.findall(
        r"weights ([\d,]+) bytes  file ([\d,]+) bytes  success (\d+)%", out.replace(",", "")
    )
    assert int(after[0]) < 0.3 * int(before[0])
    assert int(after[1]) == Path("run/policy.onnx").stat().st_size < 0.35 * int(before[1])
    assert min(int(before[2]), int(after[2])) >= 85
    assert (
        "named like one of a run's own files"
        in cli("export", "run", "--format", "c", "--out", "run/policy.safetensors")[2]
    )
