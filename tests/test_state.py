import numpy as np
import pytest
from safetensors import numpy as safetensors

import minitensor as mt
from minitensor import state


def test_round_trip_keeps_values_order_and_strides(backend, tmp_path):
    net, other, path = mt.MLP([2] * 13), mt.MLP([2] * 13), tmp_path / "net.safetensors"
    mt.save(net.state_dict(), path)
    assert list(mt.load(path)) == [f"{i}.{name}" for i in range(12) for name in ("weight", "bias")]
    other.load_state_dict(mt.load(path))
    np.testing.assert_array_equal(other(mt.ones(2)), net(mt.ones(2)))
    odd = {"transposed": np.arange(6).reshape(2, 3).T, "scalar": np.float64(0.1), "tensor": mt.ones(2)}
    mt.save(odd, path)
    for name, value in mt.load(path).items():
        np.testing.assert_array_equal(value, np.asarray(odd[name]), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("1.bias"), r"missing keys \['1.bias'\]"),
        (lambda s: s.update(extra=np.ones(1)), r"unexpected keys \['extra'\]"),
        (lambda s: s.update({"1.weight": np.ones((3, 1))}), r"'1.weight' has shape \(3, 1\).*needs \(1, 3\)"),
        (lambda s: s.update({"1.bias": np.array(["x"])}), "'1.bias' has dtype"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    net, given = mt.MLP([2, 3, 1]), mt.MLP([2, 3, 1]).state_dict()
    before = net.state_dict()
    change(given)
    with pytest.raises((ValueError, TypeError), match=message):
        net.load_state_dict(given)
    np.testing.assert_equal(net.state_dict(), before)


def test_files_from_elsewhere_damaged_missing_and_newer(tmp_path, monkeypatch):
    path = tmp_path / "w.safetensors"
    with pytest.raises(FileNotFoundError, match=r"w\.safetensors"):
        mt.load(path)
    safetensors.save_file({"w": np.ones(9)}, path)
    assert mt.load(path)["w"].sum() == 9
    for content in (path.read_bytes()[:-4], b"", b"\xff" * 64):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"w\.safetensors is damaged"):
            mt.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(state, "FORMAT_VERSION", 99)
        mt.save({}, path)
    with pytest.raises(ValueError, match="format version 99"):
        mt.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "w.safetensors"
    mt.save({"w": np.ones(1)}, path)
    with pytest.raises(TypeError, match="cannot save 'w'"):
        mt.save({"w": object()}, path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*w\.safetensors"):
        mt.save({"w": np.zeros(1)}, path)
    assert (mt.load(path)["w"].tolist(), list(tmp_path.iterdir())) == ([1], [path])
