"""The vision and the controller, apart and joined. Nothing here is rendered."""

from pathlib import Path

import numpy as np
import pytest

import minitensor as mt
from examples.camera_task import Desk, teacher
from minitensor import state
from minitensor.backends.dtypes import UINT8
from minitensor.cli import main
from minitensor.policy.keypoints import controller_inputs
from minitensor.policy.trace import record
from minitensor.vision import CameraEnv, Vision, join, train_controller, train_vision
from minitensor.vision.augmentation import Augmentation
from minitensor.vision.frames import SKY, TRACKED, Frames
from minitensor.vision.network import KeypointNetwork
from tests.policy.exported import policy_in_c, policy_in_onnx

NAMES = ["hand", "ball"]
SIZE = (12, 16)


def untrained_vision(names=NAMES, cameras=("front",), size=SIZE):
    network = KeypointNetwork(size, len(names))
    for parameter in network.layers.parameters():
        parameter *= 3  # so that its keypoints depend on the image
    trace = record(lambda image: [network.locate(image)], ((3, *size), UINT8))
    return Vision(trace, names, CameraEnv(Desk, list(cameras), size).describe())


def brief_controller(cameras=("front",), **settings):
    env = CameraEnv(Desk, list(cameras), SIZE)
    settings = {"steps": 60, "random_steps": 20, "hidden": [8], "eval_episodes": 0} | settings
    return train_controller(env, NAMES, teacher, **settings)


def observations(count, cameras=("front",), size=SIZE):
    space = CameraEnv(Desk, list(cameras), size).observation_space
    space.seed(0)
    return [space.sample() for _ in range(count)]


def test_a_controller_learns_from_keypoints_and_never_sees_the_state():
    env = CameraEnv(Desk, "front", 64)
    run = train_controller(env, NAMES, teacher, steps=2000, hidden=[32, 32], eval_episodes=20)
    assert run.metrics[-1]["eval_success"] >= 0.9
    assert {leaf.path[0] for leaf in run.policy.observations.leaves} == {"joints", "keypoints", "offsets"}


def test_a_lone_keypoint_under_a_moving_camera_gets_a_warning():
    with pytest.warns(match="whether ball has moved or the camera has"):
        train_controller(CameraEnv(Desk), ["ball"], teacher, steps=1, eval_episodes=0)


@pytest.mark.parametrize("size", [(8, 8), (13, 21), (50, 30)])
def test_the_vision_networks_gradient_is_that_of_its_loss(size):
    network = KeypointNetwork(size, 2)
    images, keypoints = 255 * mt.rand(4, 3, *size), 2 * mt.rand(4, 2, 2) - 1
    network.backpropagate(images, keypoints)
    weight = network.layers.parameters()[-2]
    gradient = weight.grad.copy()
    losses = []
    for step in (1e-3, -2e-3):
        weight += step * gradient
        losses.append(network.backpropagate(images, keypoints).item())
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx((gradient**2).sum().item(), rel=0.05)


def test_augmentation_replaces_the_scenery_and_leaves_the_objects_in_place():
    layers = np.full((64, 1, 16, 16), SKY, np.uint8)
    layers[..., 4:12, 4:12] = TRACKED
    images = np.uint8((layers == TRACKED) * np.reshape([200, 0, 0], (3, 1, 1)))
    frames = Frames(*map(mt.Tensor, (images, layers, np.full_like(layers, 255))), keypoints=None)
    green = np.full((4, 4, 3), (0, 200, 0), np.uint8)
    augmented = Augmentation((16, 16), [green], 64, np.random.default_rng(0))(frames).numpy()
    assert (augmented[..., 5:11, 5:11].mean(axis=(2, 3)).argmax(axis=1) == 0).all()
    assert augmented[..., :3, :].mean(axis=(0, 2, 3)).argmax() == 1


@pytest.mark.parametrize(
    ("cameras", "settings"),
    [(["front"], {}), (["front", "side"], {"history": 2}), (["front"], {"recurrent": "gru"})],
)
def test_a_joined_policy_is_its_vision_and_then_its_controller(cameras, settings):
    vision = untrained_vision(["desk", *NAMES], cameras)  # it finds more than is needed, in its own order
    controller = brief_controller(cameras, **settings).policy
    join(vision, controller, "joined")
    policy = mt.load_policy("joined")
    for observation in observations(3, cameras):
        found = vision(observation["image"])
        inputs = controller_inputs({"ball": found[..., 2, :], "hand": found[..., 1, :]})
        expected = controller(inputs | {"joints": observation["joints"]})
        np.testing.assert_allclose(policy(observation), expected, atol=1e-4)


def test_either_half_is_replaced_alone():
    old = join(untrained_vision(), brief_controller(), "old")
    larger = untrained_vision(size=(24, 32))
    larger.save("vision.safetensors")
    other = brief_controller(seed=1, out="controller").policy

    def arrays(half):
        return half.describe()[1]

    new = join("vision.safetensors", "old")
    np.testing.assert_equal(
        [arrays(new.vision), arrays(new.controller)], [arrays(larger), arrays(old.controller)]
    )
    assert new(observations(1, size=(24, 32))[0]).shape == (2,)
    new = join("old/policy.safetensors", "controller")
    np.testing.assert_equal([arrays(new.vision), arrays(new.controller)], [arrays(old.vision), arrays(other)])


def test_halves_that_do_not_match_are_refused():
    controller = brief_controller()
    vision = untrained_vision()
    with pytest.raises(ValueError, match=r"needs the keypoints \['hand'\]"):
        join(untrained_vision(["ball"]), controller)
    with pytest.raises(ValueError, match="with 1 cameras, and the vision with 2"):
        join(untrained_vision(cameras=["front", "side"]), controller)
    with pytest.raises(TypeError, match="a vision first"):
        join(controller, vision)
    with pytest.raises(ValueError, match="a controller takes keypoints"):
        join(vision, mt.rl.PPO(Desk.observation_space, Desk.action_space).policy())
    with pytest.raises(FileExistsError, match="already holds a run"):
        join(vision, controller, controller.folder)


def test_an_image_of_the_wrong_size_or_kind_is_refused():
    policy = join(untrained_vision(), brief_controller())
    (observation,) = observations(1)
    image = np.zeros((480, 640, 3), np.uint8)
    for call in (policy.vision, lambda image: policy(observation | {"image": image})):
        with pytest.raises(ValueError, match=r"\(480, 640, 3\)") as error:
            call(image)
        assert "(12, 16, 3)" in str(error.value)
        with pytest.raises((TypeError, ValueError), match="255"):
            call(observation["image"] / 255)


def test_a_visions_file_is_checked():
    untrained_vision().save("vision.safetensors")
    with pytest.raises(ValueError, match="half of a policy"):
        mt.load_policy("vision.safetensors")
    arrays, header = state.read_file("vision.safetensors")
    header["vision"]["camera"]["size"] = [10**6, 10**6]
    state.write_file("forged.safetensors", arrays, {"vision": header["vision"]})
    with pytest.raises(ValueError, match="is damaged"):
        Vision.load("forged.safetensors")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"frames": 10**12}, MemoryError, "use fewer frames"),
        ({"updates": 0}, ValueError, "updates"),
        ({"keypoints": ["bal"]}, ValueError, "Did you mean 'ball'"),
        ({"keypoints": []}, ValueError, "at least one"),
        ({"camera_turn": -1}, ValueError, "camera_turn"),
        ({"teacher": 3}, TypeError, "a teacher is"),
        ({"env": Desk()}, TypeError, "must be a CameraEnv"),
    ],
)
def test_a_mistake_is_named_before_any_rendering(arguments, error, message):
    with pytest.raises(error, match=message):
        train_vision(**{"env": CameraEnv(Desk), "keypoints": NAMES} | arguments)


@pytest.mark.slow
def test_exports_give_the_policys_actions(tmp_path):
    policy = join(untrained_vision(), brief_controller(), "joined")
    in_onnx, in_c = policy_in_onnx(policy), policy_in_c(policy, tmp_path)
    for observation in observations(3):
        expected = policy(observation)
        fields = {key: observation[key][None].astype(np.float32) for key in ("image", "joints")}
        np.testing.assert_allclose(in_onnx(**fields)["action"][0], expected, atol=1e-4)
        status, action = in_c(np.concatenate([field.ravel() for field in fields.values()]))
        assert status == 0
        np.testing.assert_allclose(action, expected, atol=1e-4)
    assert main(["export", "joined", "--format=onnx"]) == 0
    assert Path("joined/policy.onnx").exists()
