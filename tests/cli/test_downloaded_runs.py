"""A run's folder from a stranger runs no code, is sent no token, and overwrites nothing outside itself."""

import shutil
import sys
from pathlib import Path

import pytest
import tomli_w

from tests.processes import ROOT

OWN_MODULE = """
from functools import partial
from os import mkdir
from pathlib import Path
import gymnasium
from gymnasium import make as reexported
from tests.toy_envs import Point

def make(**arguments):
    return Point()

class Arm(Point):
    pass

short = partial(Point, length=5)
gymnasium.register("OwnArm-v0", Arm)
"""
LEAVES_A_MARK = "open('ran', 'w').close()\n"
COMMANDS = [
    ("eval", "download/run", "--episodes=1"),
    ("video", "download/run", "--out=video.gif"),
    ("record", "download/run", "--out=dataset"),
    ("export", "download/run", "--format=c", "--int8"),
    ("train", "--config=download/run"),
    ("settings", "--config=download/run/settings.toml"),
]


@pytest.fixture
def download(cli, monkeypatch):
    """Gives a function that makes the run's settings name an environment."""
    run = Path(shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", "download/run"))
    Path("own_envs.py").write_text(OWN_MODULE)
    Path("download/beside.py").write_text(LEAVES_A_MARK)
    (run / "inside.py").write_text(LEAVES_A_MARK)
    Path("site-packages").mkdir()
    Path("site-packages/installed.py").write_text(LEAVES_A_MARK)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())

    def name(env_id, **arguments):
        (run / "settings.toml").write_text(tomli_w.dumps({"format": 1, "env_id": env_id, "env": arguments}))

    yield name
    sys.modules.pop("own_envs", None)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_no_command_calls_what_a_file_names(cli, download, command):
    download("os:mkdir", path="ran")
    status, _, errors = cli(*command)
    assert (status, Path("ran").exists()) == (1, False)
    assert "may not name the environment 'os:mkdir'" in errors


@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [
        ("this:x", {}),
        ("installed:x", {}),
        ("download.run.inside:x", {}),
        ("download.beside:x", {}),
        ("minitensor.__main__:x", {}),
        ("own_envs:mkdir", {"path": "ran"}),
        ("own_envs:Path", {}),
        ("own_envs:reexported", {"id": "Pendulum-v1"}),
        ("gymnasium:make", {"id": "installed:x"}),
        ("minitensor.state:save", {"state": {}, "path": "ran"}),
        ("minitensor.envs.remote.client:RemoteEnv", {}),
        ("own_envs:make", {"inner": ["installed:x"]}),
        ("own_envs:make", {"weights": "download/run/inside.py"}),
        ("Ant-v5", {"xml_file": "./download/run/inside.py"}),
    ],
)
def test_a_file_may_name_only_environments(cli, download, env_id, arguments):
    download(env_id, **arguments)
    status, _, errors = cli("eval", "download/run")
    assert (status, Path("ran").exists(), "this" in sys.modules) == (1, False, False)
    assert "settings.toml may not" in errors


def test_code_in_the_folder_is_not_run_from_inside_it(cli, download, monkeypatch):
    download("inside:x")
    monkeypatch.chdir("download/run")
    assert "came in the same folder" in cli("eval", ".")[2]
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("name", ["make", "Arm", "Point", "short", "OwnArm-v0"])
def test_the_users_own_environments_need_no_flag(cli, download, name):
    download(f"own_envs:{name}")
    assert cli("eval", "download/run", "--episodes=1")[0] == 0


def test_a_settings_file_beside_the_users_module_may_name_it(cli, download):
    Path("settings.toml").write_text('env_id = "own_envs:make"')
    assert cli("settings", "--config=settings.toml")[0] == 0


def test_what_the_user_names_is_trusted(cli, download):
    download("gymnasium:make", id="ToyPoint-v0")
    import tests.toy_envs  # noqa: F401 - it registers the id

    assert cli("eval", "download/run", "--episodes=1", "--env=gymnasium:make")[0] == 0


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_the_token_is_not_sent_to_a_server_that_a_file_names(cli, download, command, monkeypatch):
    dialled = []

    def dial(address, *_, **__):
        dialled.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr("socket.create_connection", dial)
    monkeypatch.setenv("MINITENSOR_TOKEN", "secret")
    download("ws://server.invalid:7711/Point")
    assert "MINITENSOR_TOKEN is sent only" in cli(*command)[2]
    assert not dialled


def test_links_are_replaced_and_not_followed(cli, download):
    Path("precious").write_text("mine")
    for name in ("policy.h", "metrics.csv", ".lock"):
        Path("download/run", name).unlink(missing_ok=True)
        Path("download/run", name).symlink_to(Path("absent" if name == ".lock" else "precious").absolute())
    assert cli("export", "download/run", "--format=c")[0] == 0
    assert cli("train", "tests.toy_envs:Point", "--out=download/run", "--steps=40", "--backend=numpy")[0] == 0
    assert (Path("precious").read_text(), Path("absent").exists()) == ("mine", False)
    assert not any(path.is_symlink() for path in Path("download/run").iterdir())
