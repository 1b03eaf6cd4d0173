import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.conftest import needs


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mpiexec():
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    needs(found and importlib.util.find_spec("mpi4py"), "the mpi extra")
    return found
