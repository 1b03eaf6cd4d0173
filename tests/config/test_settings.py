import pytest

from minitensor.config.parsing import parse_value
from minitensor.rl import DDPG


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("random_steps", "1e3", 1000),
        ("random_steps", "1_000", 1000),
        ("gamma", ".5", 0.5),
        ("noise", "1", 1.0),
        ("layer_norm", "True", True),
        ("hidden", "64,32", (64, 32)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", "(64,)", (64,)),
        ("hidden", "64", (64,)),
    ],
)
def test_values_as_people_type_them(name, text, value):
    parsed = getattr(DDPG.settings_type(**{name: parse_value(text)}), name)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gamma", "nan"),
        ("gamma", "high"),
        ("batch_size", "0"),
        ("batch_size", "1.5"),
        ("hidden", "64x2"),
        ("layer_norm", "2"),
    ],
)
def test_a_bad_value_is_named_with_its_key(name, text):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
        DDPG.settings_type(**{name: parse_value(text)})
