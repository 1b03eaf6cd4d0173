"""A kernel cache that is damaged, or whose disk is full, costs a compilation and nothing else."""

import contextlib
import shutil

import pytest

import minitensor as mt
from minitensor.backends.cpu.cache import KernelCache, default_folder
from tests.processes import python

CONSTANT = 0x1122334455667788  # easy to find in machine code


def add_constant(x):
    return x + CONSTANT


def compiled_in(folder):
    native = KernelCache(folder).compile(add_constant, "int64(int64)")
    assert native.ctypes(1) == CONSTANT + 1
    return native


DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_then_cached(tmp_path, suffix, damage):
    compiled_in(tmp_path)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert compiled_in(tmp_path).cache_hits == 0
    assert compiled_in(tmp_path).cache_hits == 1


def test_changed_machine_code_is_never_run(tmp_path):
    compiled_in(tmp_path)
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(file.read_bytes().replace(CONSTANT.to_bytes(8, "little"), bytes(8)))
    assert compiled_in(tmp_path).cache_hits == 0


@contextlib.contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 2000])  # bytes: for nothing, or for the index alone
def test_a_full_disk_gives_a_warning_and_working_kernels(tmp_path, room):
    with pytest.warns(UserWarning, match="cannot keep the compiled kernels"), files_limited_to(room):
        compiled_in(tmp_path)
    assert compiled_in(tmp_path).cache_hits == 0
    assert compiled_in(tmp_path).cache_hits == 1


@pytest.mark.slow
def test_a_program_runs_after_one_of_the_real_kernels_is_truncated(tmp_path):
    mt.capture(lambda x: x + 1)(mt.ones(2))  # fills the cache
    copy = shutil.copytree(default_folder(), tmp_path / "minitensor" / default_folder().name)
    for file in copy.rglob("loops.replay*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    program = "import minitensor as mt; print(mt.capture(lambda x: x.sum())(mt.ones(3)).item())"
    result = python("-c", program, NUMBA_CACHE_DIR=str(tmp_path))
    assert result.stdout == "3.0\n", result.stderr
    assert "compiling the CPU kernels" in result.stderr
