"""From a task and a teacher to a policy that sees, at a small size."""

import re

import mujoco
import numpy as np
import pytest
from PIL import Image

import minitensor as mt
from examples.camera_task import XML, Desk, teacher
from minitensor.cli import main
from minitensor.runs.overlay import COLORS
from minitensor.vision import CameraEnv, Look, join, train_controller, train_vision
from minitensor.vision.frames import MOVING, SKY, SURFACES, TRACKED, render_frames
from minitensor.vision.mounting import MountingError
from tests.processes import ROOT, python

NAMES = ["ball", "hand"]


def camera(size=32, look=None):
    return CameraEnv(Desk, "front", size, look=look)


def in_another_room():
    look = Look(
        colors={"desk": (0.2, 0.5, 0.3)},
        light_direction=(0.5, 0.3, -0.6),
        camera_shift=(0.03, 0.02, 0),
        noise=6,
    )
    return camera(look=look)


def too_large():
    return camera(size=40)


@pytest.fixture(scope="module")
def run(opengl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with camera() as env:
        vision = train_vision(env, NAMES, teacher, frames=600, updates=250)
        controller = train_controller(env, NAMES, teacher, steps=3000, out=folder / "controller")
    join(vision, controller, folder)
    return str(folder)


@pytest.mark.parametrize("flags", [[], ["--env", f"{__name__}:in_another_room"]])
def test_the_policy_succeeds_in_its_own_look_and_in_another(run, flags, capsys):
    """Standing still succeeds in about 3% of episodes."""
    assert main(["eval", run, "--episodes=20", *flags]) == 0
    assert float(re.search(r"success (\S+)%", capsys.readouterr().out)[1]) >= 80


def test_an_environment_with_another_size_of_image_is_refused(run, capsys):
    assert main(["eval", run, "--env", f"{__name__}:too_large"]) == 1
    assert re.search(r"trained with .*32, 32, 3.* has .*40, 40, 3", capsys.readouterr().err)


def test_the_film_has_a_ring_around_the_ball(run):
    assert main(["video", run, "--out=film.gif", "--episodes=1", "--seconds=0.03", "--width=416"]) == 0
    with Image.open("film.gif") as film:
        frame = np.asarray(film.convert("RGB")).astype(int)
    is_ring = np.abs(frame - COLORS[0]).max(axis=2) < 12
    is_ring[:40, :60] = False  # the legend
    with CameraEnv(Desk, "front", len(frame), masks=["ball"]) as env:
        is_ball = env.reset(seed=0)[0]["mask"]
    ring, ball = (np.argwhere(pixels).mean(axis=0) for pixels in (is_ring, is_ball))
    np.testing.assert_allclose(ring, ball, atol=13)  # one of the camera's pixels


def test_int8_weights_are_scored(run, capsys):
    assert main(["export", run, "--format=c", "--int8", "--episodes=1", "--out=small.h"]) == 0
    assert capsys.readouterr().out.count("over 1 episodes") == 2


def test_one_seed_gives_one_vision(opengl):
    with camera(16) as env:
        first, again, other = (
            train_vision(env, NAMES, frames=8, updates=2, seed=seed).describe()[1] for seed in (0, 0, 1)
        )
    np.testing.assert_equal(first, again)
    assert any(not np.array_equal(first[name], other[name]) for name in first)


@pytest.mark.parametrize("mounting", [None, MountingError(0.05, 3)])
def test_frames_have_the_textures_of_the_look(opengl, mounting):
    Image.new("RGB", (9, 9), (0, 255, 0)).save("green.png")
    with camera(look=Look(textures={"desk": "green.png"})) as env:
        images = render_frames(env, NAMES, teacher, 5, mounting, seed=0).images
    red, green, blue = np.median(images[..., 8:24, 8:24], axis=(0, 2, 3))
    assert red == blue == 0 < green


def test_a_small_fixture_and_the_body_under_a_site_are_never_pasted_over(opengl):
    post = '<geom type="sphere" size="0.03" pos="0.3 0.3 0.05"/>'
    site = '<site name="centre" size="0.001"/><geom type="sphere"'
    desk = Desk()
    desk.model = mujoco.MjModel.from_xml_string(
        XML.replace('<geom type="sphere"', site).replace("</worldbody>", f"{post}</worldbody>")
    )
    desk.data = mujoco.MjData(desk.model)
    with CameraEnv(desk, "front", 64, hide=["hand"]) as env:
        (layers,) = render_frames(env, ["centre"], teacher, 1, MountingError(0, 0), seed=0).layers
    assert set(np.unique(layers)) == {SKY, SURFACES, MOVING, TRACKED}


def test_a_keypoint_that_is_out_of_view_gets_a_warning(opengl):
    with (
        CameraEnv(Desk, {"lookat": [5, 0, 0], "distance": 1}, 16) as env,
        pytest.warns(match="ball is out of"),
    ):
        train_vision(env, ["ball"], frames=4, updates=1, randomize=False)


def test_the_fetch_example_runs_at_a_tiny_size(opengl):
    sizes = ["--frames=20", "--updates=3", "--steps=250", "--episodes=1"]
    result = python(ROOT / "examples/camera_to_arm.py", "--seed=1", "--out=arm", *sizes, cwd=".")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\d+%", result.stdout.splitlines()[-1])) == 2
    assert "object0 has a median error of" in result.stdout
    leaves = mt.load_policy("arm").observations.leaves
    assert [leaf.path for leaf in leaves] == [["desired_goal"], ["image"], ["joints"]]
