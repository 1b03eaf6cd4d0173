"""`minitensor serve` and its clients. Every server here is our own, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import msgpack
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.envs.remote import wire
from minitensor.envs.remote.channel import VERSION
from minitensor.envs.remote.connection import Connection
from minitensor.envs.remote.endpoint import Endpoint
from tests.processes import environment, is_running, python, wait_until
from tests.runs import BRIEF, FLAGS, replayed_steps, timeless
from tests.toy_envs import Point

POINT, CHATTY, ENDING, DYING = (
    f"tests.{name}" for name in ("toy_envs:Point", "toy_envs:Chatty", "toy_envs:Ending", "toy_envs:Dying")
)
TOKEN = "sixteen letters…"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MINITENSOR_TOKEN", raising=False)


@contextlib.contextmanager
def serving(*arguments, port=0, **variables):
    command = [sys.executable, "-m", "minitensor", "serve", *arguments, f"--port={port}"]
    with subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE, text=True) as server:
        try:
            server.address = server.stdout.readline().split()[1]
            server.place = server.address.split("/")[2]
            server.port = int(server.place.partition(":")[2])
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield server
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def server():
    names = POINT, CHATTY, ENDING, DYING, "CartPole-v1", "FetchPush-v4"
    with serving(*names, "--max-message=1", "--max-copies=8", MINITENSOR_TOKEN="") as process:
        yield process


def at(server, name):
    return f"ws://{server.place}/{name}"


def works(address, **options):
    with mt.RemoteEnv(address, **options) as env:
        env.reset(seed=0)
        return len(env.step(env.action_space.sample())) == 5


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_client_is_an_ordinary_environment(server):
    with mt.RemoteEnv(at(server, "CartPole-v1")) as remote, gymnasium.make("CartPole-v1") as local:
        check_env(remote, skip_close_check=True)
        assert (remote.observation_space, remote.spec.id) == (local.observation_space, "CartPole-v1")
        start = {"seed": 3, "options": {"low": 0.1, "high": 0.2}}
        assert data_equivalence(remote.reset(**start), local.reset(**start), exact=True)
        for action in (0, 1, 1):
            assert data_equivalence(remote.step(action), local.step(action), exact=True)
        with pytest.raises(RuntimeError, match="AssertionError on the server"):
            remote.step(7)
        assert remote.step(0)


@pytest.mark.filterwarnings("ignore:compute_reward does not give")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (POINT, BRIEF),
        (CHATTY, BRIEF | {"envs": 3, "workers": 0}),
        (ENDING, BRIEF | {"envs": 4, "workers": 2, "policy_lag": True}),
        ("FetchPush-v4", BRIEF | {"envs": 2, "steps": 120, "eval_every": 0, "eval_episodes": 1}),
        ("CartPole-v1", {"steps": 300, "rollout": 64, "log_every": 50, "eval_episodes": 2}),
    ],
)
def test_training_gives_the_same_bits_as_locally(server, name, settings):
    remote, local = (timeless(rl.train(source, **settings).folder) for source in (at(server, name), name))
    np.testing.assert_equal(remote[::2], local[::2])


@pytest.mark.filterwarnings("ignore:compute_reward does not give")
@pytest.mark.parametrize("name", [POINT, CHATTY])
def test_a_round_trip_steps_every_copy_and_another_labels_many_batches(server, name, monkeypatch):
    calls, call = [], Connection.call
    monkeypatch.setattr(Connection, "call", lambda *a, **k: calls.append(a[1]) or call(*a, **k))
    settings = BRIEF | {"steps": 600, "envs": 5, "workers": 0, "batches_per_draw": 50, "eval_episodes": 0}
    assert rl.train(at(server, name), **settings).metrics[-1]["updates"] == 590
    assert calls.count("step_copies") == 600 / 5
    assert calls.count("goals") <= 590 / 50 + 11  # with those that check the function


@pytest.mark.parametrize("algo", ["a3c", "ga3c"])
def test_each_worker_connects_for_itself(server, algo):
    assert rl.train(at(server, "CartPole-v1"), algo, 600, workers=2, eval_episodes=1).metrics[-1]["updates"]


@pytest.mark.slow
def test_the_client_needs_no_mujoco(server):
    for module in ("mujoco", "gymnasium_robotics"):
        Path(f"{module}.py").write_text("raise ImportError('not on this board')")
    address = at(server, "FetchPush-v4")
    trained = python("-m", "minitensor", "train", address, *FLAGS, "--set=envs=2", "--out=run", cwd=".")
    assert "DDPG+HER on FetchPush-v4" in trained.stdout, trained.stderr
    assert "success" in python("-m", "minitensor", "eval", "run", "--episodes=1", cwd=".").stdout


def test_only_the_named_environments_are_served_as_they_were_named(server):
    for name in ("Pendulum-v1", "os:getpid", ""):
        with pytest.raises(ConnectionError, match=r"404.*environments here: /tests.toy_envs:Point, /"):
            mt.RemoteEnv(at(server, name))
    with pytest.raises(ValueError, match=r"env\.length goes in `minitensor serve --set`"):
        rl.train(at(server, POINT), **{"env.length": 3})
    with pytest.raises(ValueError, match=r"env\.token goes in MINITENSOR_TOKEN"):
        rl.train(at(server, POINT), **{"env.token": TOKEN})
    with pytest.raises(ValueError, match="9 copies are more than its --max-copies, 8"):
        rl.train(at(server, POINT), envs=9, workers=0)
    with pytest.raises(ConnectionError, match="raise its --max-message"):
        rl.train(at(server, POINT), **BRIEF | {"batch_size": 4000, "batches_per_draw": 20})
    with pytest.raises(ValueError, match="an address is ws://HOST:PORT/ENV"):
        rl.train(f"tcp://{server.place}")


def test_other_versions_and_web_pages_are_refused(server):
    for options, status in [
        ({"subprotocols": ["minitensor.v2"]}, 426),
        ({"subprotocols": [VERSION], "origin": "http://localhost"}, 403),
    ]:
        with pytest.raises(InvalidStatus, match=str(status)):
            connect(at(server, POINT), proxy=None, **options)


BAD_MESSAGES = [
    b"\xc1",
    b"\x80\x04K\x01.",  # a pickle
    b"\xdd\xff\xff\xff\xff",  # a list that claims four billion items
    b"\x91" * 5000,
    msgpack.packb(["__init__"]),
    msgpack.packb(["step", msgpack.ExtType(1, msgpack.packb(["O", [1], bytes(8)]))]),
    bytes(2**20 + 1),
]


def test_garbage_and_clients_that_stall_die_or_vanish_harm_no_other(server):
    place, random = ("127.0.0.1", server.port), np.random.default_rng(0)
    with mt.RemoteEnv(at(server, POINT), timeout=20) as bystander, contextlib.ExitStack() as stack:
        bystander.reset(seed=0)
        for _ in range(150):  # more handshakes than the server keeps
            stack.enter_context(socket.create_connection(place)).sendall(b"GET / HT")
        for garbage in (
            random.bytes(50_000),
            b"GET / HTTP/1.1\r\n\r\n",
            b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 9999,
        ):
            with socket.create_connection(place) as link, contextlib.suppress(OSError):
                link.sendall(garbage)
        for message in BAD_MESSAGES:
            with connect(at(server, POINT), subprotocols=[VERSION], proxy=None) as rude:
                assert wire.unpacked(rude.recv())[1]["env"]["id"] == "Point"
                with pytest.raises(ConnectionClosed):
                    rude.send(message)
                    rude.recv(20)
        endpoint = Endpoint(at(server, POINT), token=None, ca_file=None)
        stalled = endpoint.connect(timeout=20)
        stalled.socket.sendall(b"\x82\xfe\x10")  # the start of a frame
        vanished = endpoint.connect(timeout=20)
        vanished.socket.close()
        with (
            pytest.raises(ConnectionError, match="call reset"),
            pytest.warns(UserWarning, match="lost ws://"),
        ):
            rl.train(at(server, DYING), **BRIEF)

        local = Point()
        local.reset(seed=0)
        action = np.float32([1, 1])
        np.testing.assert_equal(bystander.step(action), local.step(action))
        assert works(at(server, POINT))
        stalled.close()


def test_another_address_than_loopback_needs_a_token(capsys, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it must not listen"))
    for token in ("", "short"):
        monkeypatch.setenv("MINITENSOR_TOKEN", token)
        assert main(["serve", POINT, "--host=0.0.0.0"]) == 1
        assert "set MINITENSOR_TOKEN" in capsys.readouterr().err


def test_tokens_and_the_limits_on_clients(monkeypatch):
    drawn = "tests.toy_envs:Drawn", "--set=env.render_mode=rgb_array"
    with serving(*drawn, "--max-clients=1", "--idle=1", MINITENSOR_TOKEN=TOKEN) as server:
        assert server.place.startswith("127.0.0.1:")
        for token, message in ((None, "missing"), (TOKEN[:-1], "wrong")):
            with pytest.raises(ConnectionError, match=f"401.*the token is {message}"):
                mt.RemoteEnv(server.place, token=token)
        monkeypatch.setenv("MINITENSOR_TOKEN", TOKEN)
        with mt.RemoteEnv(server.place, render_mode="rgb_array") as first:
            first.reset()
            assert first.render().shape == (41, 61, 3)
            with pytest.raises(
                ConnectionError, match=r"^\S+ refused \(503\): it already has its --max-clients, 1"
            ):
                mt.RemoteEnv(server.place)

            def is_free():
                with contextlib.suppress(ConnectionError):
                    return works(server.place)

            wait_until(is_free)  # the first has fallen silent
            with pytest.warns(UserWarning, match="lost"):
                assert first.reset(seed=0)
    with pytest.raises(ConnectionError, match="Is `minitensor serve` running"):
        mt.RemoteEnv(server.place)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lost ")
@pytest.mark.parametrize("settings", [{}, {"envs": 4, "workers": 2, "policy_lag": True}])
def test_a_restart_loses_only_unfinished_episodes(settings):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(serving(POINT))

        def restart(row):
            if row["step"] == 110:
                first.kill()
                first.wait()
                threading.Timer(0.3, lambda: stack.enter_context(serving(POINT, port=first.port))).start()

        run = rl.train(first.place, callback=restart, **BRIEF | settings)
    steps = replayed_steps(run.folder, Point())
    assert len(steps) == 200
    cut_short = 0
    for copy in np.unique(steps["copy"]):
        own = steps.select(steps["copy"] == copy)
        follows = (own["observation"][1:] == own["next_observation"][:-1]).all(axis=1)
        np.testing.assert_array_equal(own["begins"][1:] == 0, follows)
        cut_short += (own["begins"][1:] > own["truncated"][:-1]).sum()
    assert 1 <= cut_short <= settings.get("envs", 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lost ", "ignore:collecting the steps")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_server_that_stays_away_costs_no_step_and_may_move(server, workers):
    settings = BRIEF | {"out": "run", "envs": 2, "workers": workers, "env.reconnect_seconds": 0.3}
    with serving(POINT) as first:
        sessions = Path(f"/proc/{first.pid}/task/{first.pid}/children")

        def stop(row):
            if row["step"] == 110:
                pids = sessions.read_text().split()
                os.kill(first.pid, signal.SIGINT)
                assert first.wait() == 130
                assert not any(map(is_running, pids))

        with pytest.raises(ConnectionError, match=r"has been away for 0\.3 s"):
            rl.train(first.place, callback=stop, **settings)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] >= 110
    del settings["env.reconnect_seconds"]
    assert rl.train(at(server, POINT), **settings).metrics[-1]["step"] == 200


@pytest.mark.filterwarnings("ignore:lost ", "ignore:collecting the steps")
@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_does_not_wait_for_a_server_that_is_away(workers, monkeypatch):
    trainer = os.getpid()
    reconnect = Connection.reconnect
    monkeypatch.setattr(Connection, "reconnect", lambda *a: os.kill(trainer, signal.SIGINT) or reconnect(*a))

    def stop(row):
        if row["step"] == 110:
            server.kill()
            server.wait()

    with serving(POINT) as server, pytest.raises(ConnectionError, match="stopped while waiting"):
        rl.train(server.place, out="run", envs=2, workers=workers, callback=stop, **BRIEF)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] >= 110


def test_a_server_that_comes_back_with_another_environment_is_refused():
    with serving(POINT) as first, mt.RemoteEnv(first.place) as env:
        first.kill()
        first.wait()
        time.sleep(0.1)
        with (
            serving("CartPole-v1", port=first.port),
            pytest.raises(ConnectionError, match="another environment"),
        ):
            env.reset()


NUMBERS = st.sampled_from(
    [np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), np.ones((2, 0)), np.eye(2).T]
)
LEAVES = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3) | NUMBERS
)


def nested(inner):
    keys = st.text(max_size=2) | st.integers(0, 3)
    return st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)


@given(st.recursive(LEAVES, nested, max_leaves=6))
def test_values_keep_their_types(value):
    assert repr(wire.unpacked(wire.packed(value))) == repr(value)


@given(st.binary(max_size=12), st.integers(0, 6))
def test_any_bytes_give_a_value_or_one_kind_of_error(content, code):
    for message in (content, msgpack.packb(msgpack.ExtType(code, content))):
        try:
            value = wire.unpacked(message)
        except ValueError as error:
            assert "not in minitensor's format" in str(error)
        else:
            assert not callable(value)


def test_spaces_come_through_whole():
    parts = (
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]),
        spaces.MultiBinary([2, 2]),
    )
    boxes = [("z", spaces.Box(0, 255, (2,), np.uint8)), ("a", spaces.Box(-np.inf, 1, (), np.float64))]
    space = spaces.Dict([*boxes, ("t", spaces.Tuple(parts))])
    again = wire.space_described(wire.unpacked(wire.packed(wire.described(space))))
    assert (again, list(again)) == (space, ["z", "a", "t"])
    with pytest.raises(TypeError, match="cannot be served"):
        wire.described(spaces.Text(3))


def test_masks_from_a_method_reach_the_client():
    """The environment raises on a masked action."""
    with serving("tests.research_envs:Shelves", "--set", "env.source=method") as own:
        run = rl.train(own.address, "a2c", steps=128, envs=2, workers=0, eval_episodes=2)
    assert run.policy.uses_masks
