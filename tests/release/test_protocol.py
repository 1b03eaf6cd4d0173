"""Today's server answers the release's clients, and today's client talks to the release's server."""

import contextlib
import os
import re
import subprocess
import sys
import threading

import msgpack
import numpy as np
import pytest
from gymnasium.spaces import Tuple
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.processes import ROOT, environment
from tests.release.frozen import FROZEN, read, user_code

PROTOCOL = "minitensor.v1"
TOKEN = "a token for the tests"
CONNECTIONS = read("protocol-v1")


def unpacked(message):
    """Extension types stay as their code and their content."""

    def extension(code, content):
        return code, unpacked(content)

    return msgpack.unpackb(message, ext_hook=extension, strict_map_key=False)


def assert_includes(found, expected):
    """A later server may add keys to its greeting."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_includes(found[key], value)
    else:
        assert found == expected


@pytest.fixture(scope="module")
def server():
    served = ["user_code:Reach", "user_code:Gadget", "--set=env.render_mode=rgb_array"]
    with subprocess.Popen(
        [sys.executable, "-m", "minitensor", "serve", *served, "--port=0"],
        env=environment(PYTHONPATH=f"{ROOT}{os.pathsep}{FROZEN}", MINITENSOR_TOKEN=TOKEN),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield re.search(r"ws://[^/]+", process.stdout.readline())[0]
        finally:
            process.terminate()


def dial(server, recorded, **changes):
    options = {"subprotocols": [PROTOCOL], "additional_headers": recorded["headers"], "proxy": None}
    return connect(server + recorded["path"], open_timeout=60, **options | changes)


@pytest.mark.parametrize("name", CONNECTIONS)
def test_the_server_gives_the_same_answers(server, name):
    recorded = CONNECTIONS[name]
    with dial(server, recorded) as line:
        assert line.subprotocol == PROTOCOL
        error, hello = unpacked(line.recv(60))
        assert error is None
        assert_includes(hello, unpacked(bytes.fromhex(recorded["hello"]))[1])
        for request, answer in recorded["turns"]:
            line.send(bytes.fromhex(request))
            assert unpacked(line.recv(60)) == unpacked(bytes.fromhex(answer))


def test_the_recording_has_every_request():
    turns = [turn for recorded in CONNECTIONS.values() for turn in recorded["turns"]]
    requests = {unpacked(bytes.fromhex(request))[0] for request, _ in turns}
    assert requests == {"reset", "step", "render", "reset_copies", "step_copies", "goals"}


@pytest.mark.parametrize(
    ("path", "changes", "status"),
    [
        ("/user_code:Reach", {"additional_headers": {}}, 401),
        ("/user_code:Reach", {"origin": "http://localhost"}, 403),
        ("/user_code:Echo", {}, 404),
        ("/user_code:Reach", {"subprotocols": ["minitensor.v0"]}, 426),
    ],
)
def test_the_server_refuses_with_the_same_status(server, path, changes, status):
    with pytest.raises(InvalidStatus) as refusal:
        dial(server, CONNECTIONS["reach"] | {"path": path}, **changes)
    assert refusal.value.response.status_code == status


def with_the_releases_server(name, use):
    """Calls `use(address, token)` on a server that repeats the recorded answers, and checks the requests."""
    recorded = CONNECTIONS[name]
    heard = []

    def repeat(client):
        heard.append((client.request.path, client.request.headers["Authorization"]))
        client.send(bytes.fromhex(recorded["hello"]))
        with contextlib.suppress(ConnectionClosed):
            for _, answer in recorded["turns"]:
                heard.append(unpacked(client.recv()))
                client.send(bytes.fromhex(answer))
            heard.append(unpacked(client.recv()))  # there should be no more

    with serve(repeat, "127.0.0.1", 0, subprotocols=[PROTOCOL]) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        results = use(f"ws://127.0.0.1:{listener.socket.getsockname()[1]}{recorded['path']}", TOKEN)
    assert heard[0] == (recorded["path"], recorded["headers"]["Authorization"])
    assert heard[1:] == [unpacked(bytes.fromhex(request)) for request, _ in recorded["turns"]]
    return results


def test_the_client_plays_a_goal_environment_on_the_releases_server():
    observation_space, action_space, *results = with_the_releases_server("reach", user_code.use_remote_reach)
    env = user_code.Reach()
    assert list(observation_space.items()) == list(env.observation_space.items())
    assert action_space == env.action_space
    expected = [env.reset(seed=1, options={"level": 2})]
    expected += [env.step(np.float32([turn, 2])) for turn in range(user_code.EPISODE_STEPS)]
    expected += [env.render(), np.array([-1.5, -0.25])]
    np.testing.assert_equal(results, expected)


def test_the_client_reads_every_kind_of_space_value_and_error():
    observation_space, action_space, *results = with_the_releases_server(
        "gadget", user_code.use_remote_gadget
    )
    env = user_code.Gadget()
    assert isinstance(observation_space, Tuple)
    assert (observation_space, action_space) == (env.observation_space, env.action_space)
    np.testing.assert_equal(results, [env.reset(seed=1), env.step(np.array([1, 2])), True])
