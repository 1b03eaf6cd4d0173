"""Cameras for a MuJoCo environment: what they show, and what they keep from the policy."""

import gymnasium
import mujoco
import numpy as np
import pytest
from PIL import Image

from examples.camera_task import XML, Desk
from minitensor import rl
from minitensor.envs.camera.shapes import Points
from minitensor.vision import CameraEnv, Look
from tests.processes import python

POSE = {"lookat": [0, 0, 0], "distance": 1, "azimuth": 60, "elevation": -50}
MOVED = Look(camera_shift=(0.05, -0.03, 0.1), camera_turn=(4, -3, 10))


def first(env, seed=0):
    with env:
        return env.reset(seed=seed)[0]


def centre_of(mask):
    """As a keypoint."""
    rows, columns = np.nonzero(mask)
    return 2 * (np.array([columns.mean(), rows.mean()]) + 0.5) / mask.shape[::-1] - 1


def test_the_observation_has_images_masks_and_joints():
    space = CameraEnv(Desk, ["front", POSE], (24, 32), masks=["ball"]).observation_space
    shapes = {key: part.shape for key, part in space.items()}
    assert shapes == {"image": (2, 24, 32, 3), "mask": (2, 24, 32), "joints": (4,)}


@pytest.mark.parametrize(
    ("name", "hidden_joint", "keys"),
    [
        ("FetchPickAndPlace-v4", "object0:joint", ["desired_goal", "joints"]),
        ("Reacher-v5", "target_x", ["joints"]),
        ("Pusher-v5", "obj_slidex", ["joints"]),
    ],
)
def test_the_readings_say_nothing_of_the_objects(name, hidden_joint, keys):
    with CameraEnv(name) as env:
        assert sorted(env.observation_space) == sorted(["image", *keys])
        state, _ = env.env.reset(seed=0)
        before = env.readings(state)["joints"]
        env.data.joint(hidden_joint).qpos += 0.1
        env.data.joint(hidden_joint).qvel += 0.1
        np.testing.assert_array_equal(env.readings(state)["joints"], before)
        env.data.qpos += 0.1
        assert (env.readings(state)["joints"] != before).sum() == len(before) / 2  # the positions


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": 4}, ValueError, "size must be at least 8"),
        ({"size": 10**6}, ValueError, "at most 2,048"),
        ({"size": (8, 8, 3)}, ValueError, r"\(height, width\)"),
        ({"camera": "frnt"}, ValueError, "Did you mean 'front'"),
        ({"camera": {"zoom": 2}}, ValueError, "zoom"),
        ({"camera": {"distance": -1}}, ValueError, "distance"),
        ({"camera": 0}, TypeError, "a name, a pose"),
        ({"camera": ["front"] * 100}, ValueError, "from 1 to 16"),
        ({"masks": ["bal"]}, ValueError, "Did you mean 'ball'"),
        ({"joints": ["z"]}, ValueError, "unknown joint"),
        ({"keep": ["goal"]}, ValueError, "not a Dict"),
        ({"look": {"noise": 1}}, TypeError, "must be a Look"),
        ({"env": "CartPole-v1"}, TypeError, "needs a MuJoCo environment"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        CameraEnv(**{"env": Desk} | arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"noise": -1}, {"light_direction": (0, 0, 0)}, {"camera_shift": 1}, {"textures": "a.png"}],
)
def test_a_mistake_in_a_look_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        Look(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["glfw", "absent"])  # they fail at the first frame, and on import
def test_without_opengl_it_says_what_to_install(library):
    code = "from minitensor.vision import CameraEnv; CameraEnv('Reacher-v5').reset()"
    result = python("-c", code, DISPLAY="", WAYLAND_DISPLAY="", MUJOCO_GL=library)
    assert "Install libosmesa6" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("look", [None, MOVED])
def test_a_point_projects_to_the_centre_of_its_mask(opengl, look):
    with CameraEnv(Desk, ["front", POSE], (96, 128), masks=["hand", "ball"], look=look) as env:
        observation, _ = env.reset(seed=0)
        assert env.observation_space.contains(observation)
        ball = Points(env.model, ["ball"])(env.data)
        views = zip(env.viewpoints(), observation["image"], observation["mask"], strict=True)
        for viewpoint, image, mask in views:
            np.testing.assert_allclose(viewpoint.project(ball)[0], centre_of(mask == 2), atol=0.01)
            assert image[mask == 2].mean(axis=0).argmax() == 0  # the ball is red
            assert image[mask == 1].mean(axis=0).argmax() == 2  # and the hand blue


def test_a_look_changes_the_image_and_nothing_else(opengl):
    Image.new("RGB", (9, 9), (0, 255, 0)).save("green.png")
    Image.new("RGB", (9, 9), (1, 2, 3)).save("dark.png")
    look = Look(textures={"desk": "green.png"}, background="dark.png", colors={"ball": (0, 0, 1)})
    options = {"camera": "front", "masks": ["desk", "ball"], "state": True}
    plain = first(CameraEnv(Desk, **options))
    changed = first(CameraEnv(Desk, look=look, **options))
    image, mask = changed.pop("image"), changed["mask"]
    assert image[mask == 1].max(axis=0).nonzero()[0].tolist() == [1]
    assert image[mask == 2].mean(axis=0).argmax() == 2
    assert image[0, 0].tolist() == [1, 2, 3]
    del plain["image"]
    np.testing.assert_equal(changed, plain)


def test_noise_follows_the_seed(opengl):
    clean = first(CameraEnv(Desk, "front", masks=["desk"]))
    noisy, again = (first(CameraEnv(Desk, "front", look=Look(noise=5)))["image"] for _ in range(2))
    np.testing.assert_array_equal(noisy, again)
    assert (noisy.astype(int) - clean["image"])[clean["mask"] == 1].std() == pytest.approx(5, rel=0.1)


def test_what_is_hidden_is_not_drawn(opengl):
    assert first(CameraEnv(Desk, "front", masks=["ball"]))["mask"].any()
    assert not first(CameraEnv(Desk, "front", masks=["ball"], hide=["ball"]))["mask"].any()


def test_a_model_that_is_compiled_at_each_reset_is_followed(opengl):
    class Repainted(Desk):
        def reset(self, *, seed=None, options=None):
            self.model = mujoco.MjModel.from_xml_string(XML.replace("0.9 0.1 0.1", "0.1 0.9 0.1"))
            self.data = mujoco.MjData(self.model)
            return super().reset(seed=seed)

    observation = first(CameraEnv(Repainted, "front", masks=["ball"]))
    assert observation["image"][observation["mask"] == 1].mean(axis=0).argmax() == 1


def small_camera():
    return gymnasium.wrappers.TimeLimit(CameraEnv(Desk, "front", 16), 5)


def test_forked_workers_draw_for_themselves(opengl):
    first(small_camera())
    settings = {"steps": 40, "envs": 2, "rollout": 20, "epochs": 1, "eval_episodes": 1, "backend": "numpy"}
    returns = [
        rl.train(small_camera, "ppo", workers=workers, encoder_hidden=[8], **settings).metrics[-1][
            "eval_return"
        ]
        for workers in (0, 2)
    ]
    assert returns[0] == pytest.approx(returns[1], rel=1e-3)
