"""Running what `mt.export` writes, as a user would: through onnxruntime, and through a C compiler."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import onnxruntime

import minitensor as mt
from minitensor import trees
from minitensor.policy.export import c_header, onnx_model
from tests.conftest import needs

WARNINGS = [
    "-Wall",
    "-Wextra",
    "-pedantic",
    "-Wconversion",
    "-Wdouble-promotion",
    "-Wshadow",
    "-Werror",
    "-O2",
]
ALONE = ["-ffreestanding", "-nostdinc", "-nostdlib", "-fno-stack-protector", "-Wl,--no-undefined"]


def leaves(tree):
    return [np.asarray(node) for node in trees.nodes(tree) if isinstance(node, mt.Tensor | np.ndarray)]


def predicted(network, example):
    def tensor(leaf):
        return mt.Tensor(leaf, leaf.dtype) if isinstance(leaf, np.ndarray) else leaf

    arguments = trees.map_leaves(tensor, example if isinstance(example, tuple) else (example,))
    return leaves(getattr(network, "predict", network)(*arguments))


def assert_same(actual, expected):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = 1e-12 if theirs.dtype == np.float64 else 3e-5
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


class Onnx:
    def __init__(self, network, example, folder):
        self.path = folder / "net.onnx"
        mt.export(network, example, self.path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.path, options)
        self.inputs = {port.name: port.shape for port in self.session.get_inputs()}
        self.outputs = {port.name: port.shape for port in self.session.get_outputs()}

    def __call__(self, example):
        return self.session.run(None, dict(zip(self.inputs, leaves(example), strict=True)))


class Header:
    """It knows the signature and the shapes only from the header's first comment."""

    def __init__(self, network, example, folder):
        needs(shutil.which("gcc") and shutil.which("g++"), "gcc and g++")
        mt.export(network, example, folder / "net.h")
        self.text = (folder / "net.h").read_text()
        ports = re.findall(r" \*   (\w+): (\w+) \((.*)\)", self.text)
        self.outputs = [
            (tuple(map(int, re.findall(r"\d+", shape))), dtype)
            for name, dtype, shape in ports
            if "out" in name
        ]
        parameters = re.search(r"int net_predict\((.*)\);", self.text)[1]
        names = ", ".join(name for name, _, _ in ports)
        source = 2 * '#include "net.h"\n' + f"int run({parameters}) {{ return net_predict({names}); }}\n"
        (folder / "use.c").write_text(source)
        library = ["-shared", "-fPIC", "-o", "use.so"]
        subprocess.run(["gcc", "-std=c99", *WARNINGS, *ALONE, *library, "use.c"], check=True, cwd=folder)
        subprocess.run(["g++", *WARNINGS, "-fsyntax-only", "-x", "c++", "use.c"], check=True, cwd=folder)
        self.library = ctypes.CDLL(str(folder / "use.so"))

    def run(self, *arrays):
        return self.library.run(*(array.ctypes for array in arrays))

    def __call__(self, example):
        results = [np.zeros(shape, dtype) for shape, dtype in self.outputs]
        assert self.run(*(np.array(x, order="C") for x in leaves(example)), *results) == 0
        return results


def policy_in_onnx(policy):
    """A function from the inputs, by name, to the outputs, by name."""
    session = onnxruntime.InferenceSession(onnx_model.render(policy, "policy", ""))
    names = [port.name for port in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


def policy_in_c(policy, folder):
    """A function of the arrays before `action`, which gives the status and the action."""
    needs(shutil.which("cc"), "a C compiler")
    header = c_header.render(policy, "policy", "").decode()
    parameters = re.search(r"static inline int policy_act\((.*?)\)", header)[1]
    arguments = ", ".join(re.findall(r"\*(\w+)", parameters))
    (folder / "policy.c").write_text(
        f"{header}\nint act({parameters}) {{ return policy_act({arguments}); }}\n"
    )
    command = ["cc", "-std=c99", "-shared", "-fPIC", *WARNINGS, *ALONE, "policy.c", "-o", "policy.so"]
    subprocess.run(command, cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "policy.so"))

    def act(*arrays):
        action = np.zeros(policy.actions.width, np.float32)
        return library.act(*(array.ctypes.data_as(ctypes.c_void_p) for array in (*arrays, action))), action

    return act
