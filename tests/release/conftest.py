import shutil
import sys

import pytest

from minitensor.cli import main
from tests.release.frozen import FROZEN


@pytest.fixture(autouse=True)
def in_a_folder_with_the_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(FROZEN / "demos", "demos")


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed, and gives what it printed."""

    def run(*arguments):
        assert main([*map(str, arguments), "--traceback"]) == 0
        return capsys.readouterr().out

    return run
