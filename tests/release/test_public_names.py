"""All that was public in the release is still there. Additions are allowed."""

import importlib
import inspect
import re
from pathlib import Path

import gymnasium
import pytest
import tomli_w

import minitensor as mt
from minitensor.cli import main
from tests.release.frozen import read, user_code

try:
    import tomllib
except ImportError:  # Python 3.10
    import tomli as tomllib

NAMES = read("public/names")
MEMBERS = read("public/members")
FLAGS = read("public/flags")
SETTINGS = read("public/settings")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def find(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def assert_takes_the_same_calls(function, released):
    """Each parameter keeps its place, its name and its default, and a new one is optional."""
    signature = inspect.signature(function)
    now = signature.parameters
    in_order = [parameter for parameter in now.values() if parameter.kind.name in POSITIONAL]
    for place, (name, kind, *default) in enumerate(released):
        if kind.startswith("VAR_"):
            assert kind in [parameter.kind.name for parameter in now.values()], name
            continue
        if kind in NAMED:
            signature.bind_partial(**{name: None})
        if kind == "POSITIONAL_OR_KEYWORD":
            assert in_order[place].name == name
        parameter = in_order[place] if kind in POSITIONAL else now.get(name)
        if default and parameter is not None:  # or else it is now one of the **keywords
            assert repr(parameter.default) == default[0], name

    required = [(name, kind) for name, kind, *default in released if not default]
    by_place = [None for _, kind in required if kind in POSITIONAL]
    by_name = {name: None for name, kind in required if kind == "KEYWORD_ONLY"}
    signature.bind(*by_place, **by_name)


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=5, *, c=2: None,
        lambda a, b=1: None,
        lambda a, b=1, *, c=2, d: None,
        lambda a, /, b=1, *, c=2: None,
    ],
)
def test_the_check_of_signatures_notices_a_break(changed):
    released = [
        ["a", "POSITIONAL_OR_KEYWORD"],
        ["b", "POSITIONAL_OR_KEYWORD", "1"],
        ["c", "KEYWORD_ONLY", "2"],
    ]
    assert_takes_the_same_calls(lambda a, b=1, c=2, d=3: None, released)
    with pytest.raises((AssertionError, IndexError, TypeError)):
        assert_takes_the_same_calls(changed, released)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_place_its_arguments_and_its_bases(name):
    module, _, attribute = name.rpartition(".")
    assert attribute in importlib.import_module(module).__all__
    value = find(name)
    if "signature" in NAMES[name]:
        # IMPALA's (*spaces, **options) went straight to A2C's constructor, so it took exactly those calls.
        released = NAMES[name.replace("IMPALA", "A2C")]["signature"]
        assert_takes_the_same_calls(value, released)
    for base in NAMES[name].get("bases", []):
        assert issubclass(value, find(base))


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    mt.set_backend("cpu")
    return user_code.examples(tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("name", MEMBERS)
def test_an_object_keeps_its_documented_members(examples, name):
    for member, signature in MEMBERS[name].items():
        value = getattr(examples[name], member)
        if signature is not None:
            assert_takes_the_same_calls(value, signature)


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    for flag, released in FLAGS[command].items():
        # Help lists a flag as "  --flag VALUE  meaning", where VALUE may be "{one,other}".
        listed = re.search(rf"(?m)^  (?:-\S+, )*{flag}(?: (\S+))?(?:,|  |$)", text)
        assert listed, flag
        assert bool(listed[1]) == released["takes_value"], flag
        if released["choices"] and listed[1].startswith("{"):
            assert set(released["choices"]) <= set(listed[1].strip("{}").split(","))


def test_the_version_flag_stays(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"minitensor {mt.__version__}\n"


@pytest.mark.parametrize("agent", SETTINGS)
def test_a_file_with_all_of_an_agents_settings_is_read_as_it_was(cli, agent):
    released = SETTINGS[agent]
    Path("all.toml").write_text(tomli_w.dumps(released["values"]))
    text = cli("settings", "--config", "all.toml")
    values = tomllib.loads(text)
    assert {name: values[name] for name in released["values"]} == released["values"]
    assert set(released["unset"]) <= set(re.findall(r"(?m)^(?:# )?(\w+) =", text))


@pytest.mark.parametrize("agent", SETTINGS)
def test_an_agent_takes_and_shows_all_of_its_settings(agent):
    released = SETTINGS[agent]
    settings = {name: released["values"][name] for name in released["of_the_agent"]} | {"hidden": [4]}
    env = user_code.DiscreteReach() if agent in ("DQN", "Rainbow") else user_code.Reach()
    made = getattr(mt.rl, agent)(env.observation_space, env.action_space, **settings)
    shown = {name: getattr(made.settings, name) for name in settings}
    assert shown | {"hidden": list(shown["hidden"])} == settings


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("her", ["future", "final", "episode", "off"]),
        ("activation", ["relu", "tanh"]),
        ("preset", ["default", "reference"]),
        ("backend", ["cpu", "numpy", "cuda", "cuda-managed", "cuda-pinned"]),
    ],
)
def test_a_setting_keeps_its_choices(cli, name, choices):
    for choice in choices:
        assert tomllib.loads(cli("settings", "--algo", "ddpg", "--set", f"{name}={choice}"))[name] == choice


@pytest.mark.parametrize("task", ["CartPole", "Pendulum", "GridWorld", "PointGoal"])
def test_a_built_in_task_keeps_its_id(task):
    env = gymnasium.make(f"minitensor.tasks:minitensor/{task}-v0")
    assert isinstance(env.unwrapped, getattr(mt.tasks, task))
