import sys

import pytest

from minitensor.envs import rendering
from tests.conftest import needs


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def opengl():
    """A test that uses it is slow."""
    try:
        rendering.opengl_context(8, 8).free()
    except RuntimeError:
        needs(False, "an OpenGL library")
