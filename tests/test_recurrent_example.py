"""The recurrent example runs as a user would run it."""

import pytest

from tests.processes import python


@pytest.mark.slow
def test_adding_problem():
    result = python("examples/adding_problem.py")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 0.01  # with no memory, the best is about 0.16
