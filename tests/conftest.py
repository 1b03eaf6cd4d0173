import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import minitensor as mt
from minitensor.backends import selection
from tests import emulator, missing_packages

if importlib.util.find_spec("hypothesis"):  # a GPU machine may lack it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", metavar="BACKENDS", help="run the CUDA tests on a real GPU, for these backends")


def pytest_configure(config):
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, which slows the other workers
    # Under nohup or `&` these are ignored, and would be in the processes that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if config.getoption("--gpu"):
        config.pluginmanager.register(missing_packages)
    else:
        emulator.install()


def pytest_generate_tests(metafunc):
    on_gpu = metafunc.config.getoption("--gpu")
    cuda = on_gpu.split(",") if on_gpu else [name for name in selection.NAMES if name.startswith("cuda")]
    if "backend" in metafunc.fixturenames:
        # The CUDA backends differ only in their memory, so a test of the kernels alone needs one of them.
        kernels_alone = metafunc.definition.get_closest_marker("kernels")
        emulated = [name for name in selection.NAMES if not (kernels_alone and name.startswith("cuda-"))]
        if metafunc.definition.get_closest_marker("against_numpy"):
            emulated.remove("numpy")
        metafunc.parametrize("backend", cuda if on_gpu else emulated, indirect=True)
    if "cuda" in metafunc.fixturenames:
        metafunc.parametrize("cuda", cuda, indirect=True)


def has_a_slow_fixture(item):
    """Whether it starts MPI ranks, or needs PyTorch, CuPy, OpenGL, or g++ to build the CUDA emulator."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_on_cuda = str(parameters.get("backend")).startswith("cuda")
    slow_fixtures = {"mpiexec", "torch", "cupy", "cuda", "emulated", "opengl"}
    return is_on_cuda or bool(slow_fixtures & set(item.fixturenames))


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    for item in filter(has_a_slow_fixture, items):
        item.add_marker(pytest.mark.slow)
    if config.getoption("--gpu"):
        on_a_backend = [item for item in items if {"backend", "cuda"} & set(item.fixturenames)]
        items[:] = [item for item in on_a_backend if "emulated" not in item.fixturenames]


def needs(available, what):
    """CI must have everything; elsewhere a test is skipped without it.

    CI runs `make test` before it installs anything else, so mark such a test `slow` unless an extra has it.
    """
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def needs_minari():
    """Skips a test, or a whole file, on the Python where datasets cannot be used."""
    if sys.version_info < (3, 11):
        pytest.skip("Minari needs Python 3.11", allow_module_level=True)


@pytest.fixture(autouse=True)
def fresh_state():
    mt.set_backend("cpu")
    mt.seed(0)


@pytest.fixture
def emulated():
    """For tests that run only on the emulator."""
    needs(sys.platform == "linux" and shutil.which("g++"), "Linux and g++, for the CUDA emulator")


def choose(request):
    if not request.param.startswith("cuda"):
        mt.set_backend(request.param)
        yield request.param
        return
    on_gpu = request.config.getoption("--gpu")
    if not on_gpu:
        request.getfixturevalue("emulated")
    # The emulator's time goes with the number of threads; test_cuda.py covers the other block sizes.
    mt.set_backend(request.param, executor="graph", threads_per_block=256 if on_gpu else 64)
    yield request.param
    mt.set_backend("cuda", executor="graph")
    mt.synchronize()


@pytest.fixture
def backend(request, fresh_state):
    """Runs the test once on each backend."""
    yield from choose(request)


@pytest.fixture
def sb3(torch):
    """Stable-Baselines3, with sb3-contrib's algorithms as attributes too."""
    needs(importlib.util.find_spec("sb3_contrib"), "Stable-Baselines3 and sb3-contrib")
    modules = map(importlib.import_module, ("sb3_contrib", "stable_baselines3"))
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


@pytest.fixture
def cuda(request, fresh_state):
    """Runs the test once on each CUDA backend."""
    yield from choose(request)


@pytest.fixture(params=["eager", "captured"])
def mode(request):
    """A decorator: nothing, or `capture`."""
    return mt.capture if request.param == "captured" else lambda function: function


@pytest.fixture
def mpiexec():
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    needs(found and importlib.util.find_spec("mpi4py"), "the mpi extra")
    return found


@pytest.fixture(scope="session")
def torch():
    """The outside oracle."""
    needs(importlib.util.find_spec("torch"), "PyTorch")
    module = importlib.import_module("torch")
    module.set_num_threads(1)  # its idle threads spin, which slows the other test workers
    return module
