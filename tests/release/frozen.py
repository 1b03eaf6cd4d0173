"""Reading what release 0.1.0 left in tests/fixtures.

The tests in this folder use only the public interface, so that they outlast any change to the rest.
"""

import csv
import importlib
import json
import sys
from pathlib import Path

import numpy as np

FROZEN = Path(__file__).parent.parent / "fixtures" / "release-0.1.0"
RUNS = sorted(path.stem for path in (FROZEN / "trained").glob("*.json"))

# The runs name their environments as user_code:Class.
sys.path.append(str(FROZEN))
user_code = importlib.import_module("user_code")

# Another CPU rounds differently. One forward pass hardly shows it, and further training magnifies it.
SAME_WEIGHTS = 2e-5
AFTER_TRAINING = 1e-3


def read(name):
    return json.loads((FROZEN / f"{name}.json").read_text())


def decoded(value):
    """An observation or an array, from JSON that names each part's type."""
    ((kind, content),) = value.items()
    if kind == "dict":
        return {key: decoded(part) for key, part in content}
    if kind == "tuple":
        return tuple(decoded(part) for part in content)
    return np.array(content, kind)[()]


def assert_actions(policy, observations, expected, tolerance):
    actions = np.array([policy(decoded(observation)) for observation in observations])
    assert actions.dtype == decoded(expected).dtype
    np.testing.assert_allclose(actions, decoded(expected), rtol=tolerance, atol=tolerance)


def columns_of(metrics):
    """The columns in the text of a metrics.csv, but for its clocks and its version. An empty cell is NaN."""
    rows = list(csv.DictReader(metrics.splitlines()))
    names = [name for name in rows[0] if "seconds" not in name and name != "format"]
    return {name: np.array([float(row[name] or "nan") for row in rows]) for name in names}
