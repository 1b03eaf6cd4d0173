"""Settings as people type them, on the command line and in a file."""

import pytest

from minitensor import rl
from minitensor.cli import main
from minitensor.config.parsing import parse_toml, parse_value


@pytest.fixture(params=["flag", "file"])
def resolve(request, tmp_path, capsys):
    """Gives the settings that `train` would use, or the error message."""

    def run(name, text, algo="sac"):
        if request.param == "flag":
            source = f"--set={name}={text}"
        else:
            (tmp_path / "typed.toml").write_text(f"{name} = {text}  # a remark\n", encoding="utf-8")
            source = f"--config={tmp_path / 'typed.toml'}"
        status = main(["settings", f"--algo={algo}", source])
        out, err = capsys.readouterr()
        return err if status else parse_toml(out)

    return run


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("steps", "100k", 100_000),
        ("steps", '"100K"', 100_000),
        ("steps", "1.1M", 1_100_000),
        ("steps", "100,000", 100_000),
        ("steps", "2,500", 2500),
        ("steps", "1.000.000", 1_000_000),
        ("steps", "100 000", 100_000),
        ("steps", "2e4", 20_000),
        ("steps", "1000.0", 1000),
        ("steps", "1000.000", 1000),
        ("steps", "1.000e3", 1000),
        ("gamma", "0.990", 0.99),
        ("polyak", "1.000", 1.0),
        ("input_clip", "2.500", 2.5),
        ("hidden", "128,128", [128, 128]),
        ("activation", '"ReLU"', "relu"),
        ("activation", '"ELU"', "elu"),
        ("activation", '"LeakyReLU"', "leaky_relu"),
        ("activation", '"leaky-relu"', "leaky_relu"),
        ("her", '"Final"', "final"),
        ("backend", '"CPU"', "cpu"),
    ],
)
def test_a_clear_value_is_read(resolve, name, text, value):
    assert resolve(name, text)[name] == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("steps", "100.000"),
        ("steps", '"100.000"'),
        ("steps", "2.500"),
        ("buffer_size", "1.000"),
        ("workers", "1.000"),
        ("hidden", "[1.000, 64]"),
    ],
)
def test_a_point_that_may_separate_thousands_is_refused(resolve, name, text):
    message = resolve(name, text)
    assert "is ambiguous" in message
    assert f"{name}=" in message


@pytest.mark.parametrize(("name", "text"), [("hidden", "1,024"), ("steps", "1.2345k"), ("gamma", "1,000")])
def test_a_doubtful_value_is_not_guessed(resolve, name, text):
    assert f"{name} must be" in resolve(name, text)


def test_the_steps_flag_is_read_like_a_setting(tmp_path, capsys):
    assert main(["train", "Pendulum-v1", "--steps", "100.000", "--out", str(tmp_path / "run")]) == 1
    assert "it could mean 100 or 100000" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "value"), [("9.000", 9.0), ("100k", "100k"), ("128,128", [128, 128])])
def test_an_argument_of_the_environment_stays_plain(text, value):
    assert parse_value(text) == value
    assert type(parse_value(text)) is type(value)


@pytest.mark.parametrize(
    ("algo", "name", "hint"),
    [
        ("sac", "learning_rate", "Did you mean 'actor_lr' or 'critic_lr'?"),
        ("dqn", "learning_rate", "Did you mean 'lr'?"),
        ("ppo", "lr", "Did you mean 'actor_lr' or 'critic_lr'?"),
        ("ppo", "n_steps", "Did you mean 'rollout'"),
        ("dqn", "n_steps", "Did you mean 'n_step'"),
        ("sac", "learning_starts", "Did you mean 'random_steps'?"),
        ("sac", "gradient_steps", "Did you mean 'updates_per_step'"),
        ("sac", "tau", "'polyak' (1 - tau)"),
        ("sac", "env_args", "env.KEY=VALUE"),
    ],
)
def test_another_librarys_name_points_to_ours(resolve, algo, name, hint):
    assert hint in resolve(name, "1", algo)


@pytest.mark.parametrize("name", ["learning_starts", "gradient_steps", "use_sde", "sde_sample_freq"])
def test_a_name_with_no_equivalent_gets_no_guess(resolve, name):
    message = resolve(name, "1", "ppo")
    assert f"unknown setting '{name}'" in message
    assert "Did you mean" not in message


def test_an_agent_gives_the_same_hints():
    from tests.toy_envs import Target

    with pytest.raises(ValueError, match="'actor_lr' or 'critic_lr'"):
        rl.SAC(Target.observation_space, Target.action_space, learning_rate=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "x = " + "[" * 10_000 + "]" * 10_000,
        "x = " + "{a = " * 10_000 + "1" + "}" * 10_000,
        "[env]\nx = " + "[" * 200 + "]" * 200,
        "a." * 10_000 + "a = 1",
        "[env" + ".a" * 10_000 + "]",
        "#" * 5 * 2**20,
    ],
    ids=["lists", "tables", "argument", "key", "header", "size"],
)
def test_an_absurd_file_is_refused_by_name(tmp_path, capsys, text):
    (tmp_path / "absurd.toml").write_text(text)
    assert main(["settings", "--config", str(tmp_path / "absurd.toml")]) == 1
    message = capsys.readouterr().err
    assert "absurd.toml" in message
    assert "more than 100 deep" in message or "the limit is 4 MiB" in message
