"""How ops are cut into pieces, and which pieces wait for which."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minitensor as mt
from minitensor.backends import selection
from minitensor.backends.cpu import sharing
from minitensor.backends.cpu.loops import NEEDS
from minitensor.backends.ops import Op


def run_in_pieces(kind, function, shape, input_shapes, threads):
    """Check that the pieces together give the whole op's result, and return their outputs' shapes."""
    with selection.using(selection.named("numpy")):
        out = mt.zeros(shape)
        op = Op(kind, function, out.dtype, (out.view,), tuple(mt.randn(*s).view for s in input_shapes))
        backend = out.view.buffer.backend
        backend.execute(op)
        expected = out.numpy()
        out[...] = np.nan
        pieces = sharing.pieces(op, threads)
        for piece in pieces:
            backend.execute(piece)
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-5)
    assert sharing.shareable_work(pieces) == sharing.shareable_work([op]) > 0
    return [piece.outputs[0].shape for piece in pieces]


@pytest.mark.parametrize(
    ("rows", "threads", "first_piece"),
    [
        ((2, 3, 3, 4), 2, (1, 3, 3, 4)),
        ((1, 7, 4, 4), 2, (1, 3, 4, 4)),
        ((3, 3, 1, 4), 2, (3, 3, 1, 2)),
        ((1, 1, 5, 2), 3, (1, 1, 1, 2)),
        ((1, 1, 2, 2), 3, (1, 1, 2, 2)),
    ],
)
def test_a_convolution_is_cut_along_the_first_fair_axis(rows, threads, first_piece):
    inputs = [(*rows, 2, 3, 2), (rows[0], 2, 3, 2, 5), (*rows, 5)]
    assert run_in_pieces("conv", "relu", (*rows, 5), inputs, threads)[0] == (*first_piece, 5)


def test_pooling_is_cut_in_every_operand():
    windows, pooled = (1, 4, 3, 2, 2, 5), (1, 4, 3, 5)
    assert run_in_pieces("pool", "max", pooled, [windows], 2) == [(1, 2, 3, 5)] * 2
    assert run_in_pieces("pool", "max_gradient", windows, [windows, pooled], 2) == [(1, 2, 3, 2, 2, 5)] * 2


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=12))
def test_a_piece_waits_for_the_latest_write_that_it_overlaps(spans):
    """The first thread writes each span, and then the second reads one."""
    x, y = mt.zeros(30), mt.zeros(30)
    writes = [{0: Op("map", "copy", x.dtype, (x[at : at + size].view,), (1,))} for at, size in spans]
    read = {1: Op("map", "copy", x.dtype, (y[10:15].view,), (x[10:15].view,))}
    overlapping = [number for number, (at, size) in enumerate(spans, 1) if at < 15 and at + size > 10]
    _, reader = sharing.share([*writes, read], 2)
    assert reader.sync[0, NEEDS] == max(overlapping, default=0)
