"""A policy's ops against the function that they were recorded from: run, saved, and exported."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest

import minitensor as mt
from minitensor.backends import ops
from minitensor.policy.export import c_header, onnx_model
from minitensor.policy.export.standalone import with_int8_weights
from minitensor.tensor import apply
from tests.conftest import needs
from tests.policy.programs import (
    CASES,
    MATRIX,
    STEPS,
    WIDTH,
    assert_close,
    function_of,
    observations,
    policy_of,
)

WITH_WEIGHTS = ["batch last", "products", "changing constant", "convolution", 0, 1]


def in_onnx(policy, int8=False):
    session = onnxruntime.InferenceSession(onnx_model.render(policy, "policy", "", int8))
    return lambda batch: session.run(["action"], {"observation": batch})[0]


def in_c(policy, folder, int8=False):
    """A function of a batch. A row that the header refuses comes back as NaNs."""
    needs(shutil.which("gcc") and shutil.which("g++"), "gcc and g++")
    (folder / "policy.h").write_bytes(c_header.render(policy, "policy", "", int8))
    (folder / "use.c").write_text(
        '#include "policy.h"\nint act(float *x, float *y) { return policy_act(x, y); }\n'
    )
    strict = [
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Wconversion",
        "-Wdouble-promotion",
        "-Werror",
        "-O2",
        "use.c",
    ]
    alone = ["-ffreestanding", "-nostdinc", "-nostdlib", "-fno-stack-protector", "-Wl,--no-undefined"]
    subprocess.run(
        ["gcc", "-std=c99", *strict, *alone, "-shared", "-fPIC", "-o", "use.so"], check=True, cwd=folder
    )
    subprocess.run(["g++", "-fsyntax-only", "-x", "c++", *strict], check=True, cwd=folder)
    library = ctypes.CDLL(str(folder / "use.so"))

    def act(batch):
        actions = np.full_like(batch, np.nan)
        for observation, action in zip(batch, actions, strict=True):
            assert library.act(observation.ctypes, action.ctypes) == np.isnan(action).all()
        return actions

    return act


def test_the_cases_record_every_function():
    recorded = {(op.kind, op.function) for case in STEPS for op in policy_of(STEPS[case]).trace.ops}
    for kind in ("map", "reduce", "scatter"):
        assert {(kind, function) for function in ops.FUNCTIONS[kind]} <= recorded


@pytest.mark.kernels
@pytest.mark.parametrize("case", CASES)
def test_a_saved_policy_computes_its_function_for_any_batch(backend, case, tmp_path):
    function = function_of(case)
    policy_of(function).save(tmp_path / "p")
    plain = mt.load_policy(tmp_path / "p")
    compiled = mt.load_policy(tmp_path / "p", compile=True)
    for count in (1, 2, WIDTH):
        batch = observations(count)
        expected = function(mt.Tensor(batch)).numpy()
        for policy in (plain, compiled):
            assert_close(policy(batch), expected)
            assert_close(policy(batch[-1]), expected[-1])
    assert_close(plain(np.tile(batch, (200, 1)))[-WIDTH:], expected)  # too large to be recorded
    assert plain(observations(0)).shape == compiled(observations(0)).shape == (0, WIDTH)


@pytest.mark.parametrize("case", CASES)
def test_onnx_computes_the_function_for_any_batch(case):
    function = function_of(case)
    exported = in_onnx(policy_of(function))
    for count in (0, 1, WIDTH, 50):
        assert_close(exported(observations(count)), function(mt.Tensor(observations(count))).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_c_computes_the_function(case, tmp_path):
    function = function_of(case)
    batch = observations(50)
    assert_close(in_c(policy_of(function), tmp_path)(batch), function(mt.Tensor(batch)).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("case", WITH_WEIGHTS)
def test_int8_exports_act_as_the_rounded_policy(case, tmp_path):
    policy = policy_of(function_of(case))
    batch = observations(20)
    expected = with_int8_weights(policy)(batch)
    assert 0 < np.median(np.abs(expected - policy(batch))) < 0.05
    assert_close(in_onnx(policy, int8=True)(batch), expected)
    assert_close(in_c(policy, tmp_path, int8=True)(batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sqrt", "exp", "log", "log1p", "tanh", "sin", "cos", "floor", "sigmoid", "erf"]
)
def test_exported_maths_is_accurate_from_tiny_to_large(name, tmp_path):
    sizes = np.geomspace(1e-20, 1e5, 40 * WIDTH)
    batch = np.repeat([*sizes, *-sizes, 0], WIDTH).reshape(-1, WIDTH).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = apply(name, mt.Tensor(batch, "float64")).numpy()
    is_ordinary = np.abs(expected[:, 0]) < 1e6
    policy = policy_of(lambda x: apply(name, x))
    actual = in_c(policy, tmp_path)(batch)
    np.testing.assert_allclose(actual[is_ordinary], expected[is_ordinary], rtol=3e-6, atol=1e-30)
    assert np.isnan(actual[~np.isfinite(expected)]).all()
    np.testing.assert_allclose(
        in_onnx(policy)(batch)[is_ordinary], expected[is_ordinary], rtol=1e-5, atol=1e-6
    )


@pytest.mark.slow
def test_an_index_out_of_range_is_refused_and_never_followed(tmp_path):
    policy = policy_of(lambda x: x[mt.arange(len(x))[:, None], x.astype("int64")])
    batch = np.full((2, WIDTH), [[WIDTH], [-WIDTH - 1]], np.float32)
    assert np.isnan(in_c(policy, tmp_path)(batch)).all()
    with pytest.raises(IndexError, match="out of range"):
        policy(batch)


def test_the_stack_holds_two_layers_however_deep_the_network():
    header = c_header.render(policy_of(mt.MLP([WIDTH, *[100] * 8, WIDTH]).predict), "policy", "").decode()
    assert int(re.search(r"(\d+) bytes of stack", header)[1]) <= 4 * (2 * 100 + 2 * WIDTH)
    assert not re.search(r"#include|double (v\d|a\b)", header)


def test_each_row_of_a_batch_is_computed_as_if_it_were_alone():
    policy = policy_of(lambda x: x + x.sum(axis=0))
    assert_close(policy(observations(3)), 2 * observations(3))


def test_writes_to_a_layers_state_last_for_one_observation():
    total = mt.Tensor(MATRIX[0])

    def accumulate(x):
        total[...] += x.sum(axis=0)
        return x * total

    policy = policy_of(accumulate)
    batch = observations(3)
    for act in (policy, policy, in_onnx(policy)):
        assert_close(act(batch), batch * (batch + MATRIX[0]))
    assert total.tolist() == MATRIX[0].tolist()


def test_a_policy_that_draws_is_saved_and_draws_afresh_but_is_not_exported(tmp_path):
    def noisy(x):
        return x + mt.randn(len(x), WIDTH) * mt.rand(len(x), 1)

    policy_of(noisy).save(tmp_path / "p")
    policy = mt.load_policy(tmp_path / "p")
    batch = observations(3)
    mt.seed(1)
    expected = [noisy(mt.Tensor(part)).numpy() for part in (batch, batch[:1], batch[:1])]
    for part, drawn in zip((batch, batch[:1], batch[:1]), expected, strict=True):
        assert_close(policy(part), drawn)  # each backend has a stream of its own, with the same draws
    for render in (onnx_model.render, c_header.render):
        with pytest.raises(ValueError, match="draws random numbers"):
            render(policy, "policy", "")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_not_exported(value):
    policy = policy_of(lambda x: x @ np.where(MATRIX > 0, MATRIX, value))
    with pytest.raises(ValueError, match="not finite"):
        c_header.render(policy, "policy", "")
