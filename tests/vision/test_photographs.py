"""A folder of photographs, as a user has it."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples import fetch_looks
from examples.camera_task import Desk
from minitensor.envs.camera.photographs import read_photographs
from minitensor.vision import CameraEnv, train_vision
from minitensor.vision.backdrops import backdrops


@pytest.fixture
def folder():
    Path("photos/holiday").mkdir(parents=True)
    return Path("photos")


def test_every_kind_of_image_becomes_upright_rgb(folder):
    Image.new("L", (400, 200), 7).save(folder / "a.png")
    Image.new("RGBA", (1, 1), (255, 0, 0, 0)).save(folder / "b.png")
    Image.fromarray(np.uint16([[0, 30_000, 60_000]])).save(folder / "c.tiff")
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    Image.new("CMYK", (40, 20)).save(folder / "holiday/D.JPG", exif=on_its_side)
    (folder / ".DS_Store").write_text("hidden")

    grey, transparent, deep, turned = read_photographs(folder, 100)
    assert grey.shape == (50, 100, 3) and (grey == 7).all()
    assert transparent.tolist() == [[[128, 128, 128]]]
    assert deep[0, :, 0].tolist() == [0, 127, 255]
    assert turned.shape == (40, 20, 3)


def test_a_mixed_folder_warns_of_what_is_skipped(folder):
    Image.effect_noise((64, 64), 50).save(folder / "good.png")
    (folder / "cut.png").write_bytes((folder / "good.png").read_bytes()[:500])
    (folder / "notes.txt").write_text("hello")
    with pytest.warns(UserWarning, match=r"skipping cut.png \(damaged\), notes.txt \(not an image\)"):
        assert len(read_photographs(folder, 32)) == 1


def test_a_folder_with_no_photographs_is_refused_before_any_rendering(folder):
    def train(photographs):
        train_vision(CameraEnv(Desk), ["ball"], photographs=photographs)

    with pytest.raises(FileNotFoundError, match="fotos: it does not exist"):
        train("fotos")
    with pytest.raises(ValueError, match="no photographs in photos: it is empty"):
        train(folder)
    (folder / "notes.txt").write_text("hello")
    with pytest.raises(ValueError, match=r"it has only notes.txt \(not an image\)"):
        train(folder)


def test_backdrops_are_cut_from_the_photographs():
    photograph = np.full((5, 7, 3), (1, 2, 3), np.uint8)
    sheets = backdrops(100, (8, 12), [photograph], np.random.default_rng(0))
    is_cut = (sheets.transpose(0, 2, 3, 1) == (1, 2, 3)).all(axis=(1, 2, 3))
    assert 40 < is_cut.sum() < 80


def test_no_two_looks_of_the_example_share_a_photograph():
    names = [
        *fetch_looks.TRAINING_PHOTOGRAPHS,
        *fetch_looks.VALIDATION_PHOTOGRAPHS,
        *fetch_looks.UNSEEN_PHOTOGRAPHS,
    ]
    assert len({file.read_bytes() for file in fetch_looks.photographs(names)}) == len(names)
