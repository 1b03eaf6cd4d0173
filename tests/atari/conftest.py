import importlib.util

import pytest

from tests.conftest import needs


@pytest.fixture
def ale():
    needs(importlib.util.find_spec("ale_py"), "ale-py")
