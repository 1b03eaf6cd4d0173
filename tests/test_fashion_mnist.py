"""The Fashion-MNIST example, on small files in the dataset's format."""

import gzip
import re
import shutil

import numpy as np
import pytest

from tests.conftest import needs
from tests.processes import python


def write_bars(folder, part, count):
    """Noisy images whose label is the height of a bright bar."""
    random = np.random.default_rng(count)
    labels = random.integers(0, 10, count).astype(np.uint8)
    images = random.integers(0, 100, (count, 28, 28)).astype(np.uint8)
    images[np.arange(count), 4 + 2 * labels] = 255
    (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
    (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))


@pytest.mark.slow
def test_it_learns_and_its_header_gives_the_same_labels(tmp_path):
    needs(shutil.which("cc"), "a C compiler")
    write_bars(tmp_path, "train", 1300)
    write_bars(tmp_path, "t10k", 150)
    done = python("examples/fashion_mnist.py", "--data", tmp_path, "--out", tmp_path / "out", "--epochs", 4)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) > 95
    assert "the same label for 150 of 150" in done.stdout


def test_missing_files_get_a_message_that_says_how_to_install_them(tmp_path):
    done = python("examples/fashion_mnist.py", "--data", tmp_path)
    assert done.returncode == 1
    assert "apt install dataset-fashion-mnist" in done.stderr
    assert "Traceback" not in done.stderr
