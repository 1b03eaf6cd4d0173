import numpy as np
import pytest

import minitensor as mt
from tests.processes import python

STEP = "import minitensor as mt; print(mt.capture(mt.MLP([{}]).predict)(mt.ones((7, 3))).shape)"


def test_an_unknown_backend_names_the_nearest():
    with pytest.raises(ValueError, match=r"unknown backend 'nunpy'\. Did you mean 'numpy'"):
        mt.set_backend("nunpy")
    assert mt.get_backend() == "cpu"


def test_the_environment_variable_chooses_and_is_named_when_wrong():
    code = "import minitensor as mt; print(mt.Tensor(1.0).backend)"
    assert python("-c", code, MINITENSOR_BACKEND="numpy").stdout == "numpy\n"
    assert python("-c", code, MINITENSOR_BACKEND="").stdout == "cpu\n"
    assert "MINITENSOR_BACKEND: unknown backend 'gpu'" in python("-c", code, MINITENSOR_BACKEND="gpu").stderr


def test_mixed_backends_are_refused_and_a_copy_mends_it(mode):
    old = mt.Tensor([1.0])
    mt.set_backend("numpy")
    with pytest.raises(ValueError, match="mixed backends"):
        mode(lambda x: x + old)(mt.Tensor([2.0]))
    np.testing.assert_array_equal(mt.Tensor(old) + mt.Tensor([2.0]), [3])


def test_importing_and_eager_code_load_numpy_alone():
    code = (
        "import sys, minitensor as mt; mt.MLP([2, 2])(mt.ones((1, 2)));"
        "print([m for m in ('numba', 'scipy', 'gymnasium', 'rich', 'safetensors') if m in sys.modules])"
    )
    assert python("-c", code).stdout == "[]\n"


def test_without_numba_the_cpu_backend_says_so():
    result = python("-c", "import sys; sys.modules['numba'] = None;" + STEP.format("3, 1"))
    assert "the 'cpu' backend needs Numba" in result.stderr


@pytest.mark.slow
def test_kernels_compile_once_for_every_network_and_on_a_generic_cpu(tmp_path):
    generic = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    first = python("-c", STEP.format("3, 5, 1"), **generic)
    assert (first.stdout, first.stderr.count("compiling the CPU kernels")) == ("(7, 1)\n", 1)
    second = python("-c", STEP.format("3, 40, 9, 2"), **generic)
    assert (second.stdout, second.stderr) == ("(7, 2)\n", "")
    suite = python("-m", "pytest", "-q", "tests/backends/test_ops.py", "-k", "cpu", **generic)
    assert suite.returncode == 0, suite.stdout
