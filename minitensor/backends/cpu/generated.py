"""Kernels that are generated for `fused` ops, with their shapes and strides as constants.

A kernel goes through the rows. For each row it makes a pass over the columns, and one more pass whenever a
step needs a sum of the pass before. Addresses and numbers stay in the instruction, so ops that differ only in
those share a kernel.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types

from minitensor.backends.cpu import elementwise, exponentials
from minitensor.backends.cpu.emitter import CPU_NAME, FEATURE_LIST, I32, TRIPLE, Traced, Vector
from minitensor.backends.cpu.vector import Lanes, lane_sum
from minitensor.backends.dtypes import DType
from minitensor.backends.encoding import function_codes
from minitensor.backends.memory import Shape, View
from minitensor.backends.ops import Op, Step

_LANES = Vector(types.float32).count
_FLOAT = ir.FloatType()
_DOUBLE = ir.DoubleType()
_WORD = ir.IntType(64)


class _Layout(NamedTuple):
    """What a kernel knows of a view."""

    dtype: DType
    row_stride: int
    column_stride: int


def _apply(function: str, arguments: Sequence[Traced]) -> Lanes:
    """One of `map`'s functions, by the formulas of the general kernel."""
    (code,) = function_codes("map", function)
    a, b, c = (*arguments, *arguments, *arguments)[:3]
    zeros = a.constant(0)
    if code in exponentials.EXPONENTIALS:
        return exponentials.exponential(code, a, zeros)
    if function == "tanh":
        return exponentials.tanh(a, zeros)
    return elementwise.on_vectors(code, a, b, c, zeros)


def _passes(steps: Sequence[Step]) -> list[list[int]]:
    """The positions of the steps, in order, cut before each step that needs a sum still in progress."""
    passes: list[list[int]] = [[]]
    for at, step in enumerate(steps):
        if any(steps[argument].function == "sum" and argument in passes[-1] for argument in step.arguments):
            passes.append([])
        passes[-1].append(at)
    return passes


def _element_type(dtype: DType) -> Any:
    if dtype.kind == "f":
        return _FLOAT if dtype.itemsize == 4 else _DOUBLE
    return ir.IntType(8 * dtype.itemsize)


class _Memory:
    """Loads and stores of float32 vectors in one row of an operand."""

    def __init__(self, builder: Any, start: Any, dtype: DType, stride: int) -> None:
        self._ir = builder
        self._start = start
        self._dtype = dtype
        self._stride = stride

    def _pointer(self, column: Any, lane: int, kind: Any) -> Any:
        offset = self._ir.mul(self._ir.add(column, _WORD(lane)), _WORD(self._stride))
        return self._ir.bitcast(self._ir.gep(self._start, [offset]), kind.as_pointer())

    def load(self, column: Any, width: int) -> Any:
        stored = ir.VectorType(_element_type(self._dtype), width)
        if self._stride == 1:
            lanes = self._ir.load(self._pointer(column, 0, stored), align=1)
        else:
            lanes = stored(None)
            for lane in range(width):
                element = self._ir.load(self._pointer(column, lane, stored.element), align=1)
                lanes = self._ir.insert_element(lanes, element, I32(lane))
        if stored.element == _FLOAT:
            return lanes
        convert = {"f": self._ir.fptrunc, "i": self._ir.sitofp}.get(self._dtype.kind, self._ir.uitofp)
        return convert(lanes, ir.VectorType(_FLOAT, width))

    def store(self, column: Any, lanes: Any) -> None:
        """The operand is float32, or bool for the 0 or 1 of a comparison."""
        stored = ir.VectorType(_element_type(self._dtype), lanes.type.count)
        if stored.element != _FLOAT:
            lanes = self._ir.fptoui(lanes, stored)
        if self._stride == 1:
            self._ir.store(lanes, self._pointer(column, 0, stored), align=1)
            return
        for lane in range(stored.count):
            element = self._ir.extract_element(lanes, I32(lane))
            self._ir.store(element, self._pointer(column, lane, stored.element), align=1)


class _KernelWriter:
    """Writes the body of `function(instruction, scratch)`. A layout of None stands for a number."""

    def __init__(
        self, function: Any, shape: Shape, layouts: Sequence[_Layout | None], steps: Sequence[Step]
    ) -> None:
        self._ir = builder = ir.IRBuilder(function.append_basic_block())
        self._rows, self._columns = shape
        self._steps = steps
        self._passes = _passes(steps)

        # The instruction's first word is the kernel's address, and then each operand has one.
        words = builder.inttoptr(function.args[0], _WORD.as_pointer())
        self._operands: list[tuple[Any, _Layout]] = []
        for position, layout in enumerate(layouts, start=1):
            word = builder.gep(words, [_WORD(position)])
            if layout is None:  # the word holds the number itself
                layout = _Layout(np.dtype(np.float64), 0, 0)
                address = builder.ptrtoint(word, _WORD)
            else:
                address = builder.load(word)
            start = builder.inttoptr(address, _element_type(layout.dtype).as_pointer())
            self._operands.append((start, layout))

        # A value that a later pass needs is kept in a row on the stack.
        self._kept: dict[int, _Memory] = {}
        for positions in self._passes:
            arguments = {argument for at in positions for argument in steps[at].arguments}
            for at in sorted(arguments - {*positions, *self._kept}):
                if not steps[at].per_row:
                    row = builder.alloca(_FLOAT, self._columns)
                    row.align = 64
                    self._kept[at] = _Memory(builder, row, np.dtype(np.float32), 1)

        self._memories: list[_Memory] = []  # the operands' present row
        self._row_values: dict[int, Any] = {}  # of the `per_row` steps, as vectors of one lane

    def write(self) -> None:
        self._loop(self._rows, 1, [], self._write_row)
        self._ir.ret(_WORD(0))

    def _loop(self, stop: int, step: int, carried: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
        """for index in range(0, stop, step): carried = body(index, *carried)"""
        if stop <= step:
            return body(_WORD(0), *carried) if stop else carried
        builder = self._ir
        before = builder.block
        start = builder.append_basic_block()
        builder.branch(start)
        builder.position_at_end(start)
        firsts = [_WORD(0), *carried]
        variables = [builder.phi(value.type) for value in firsts]
        carried = body(*variables)
        next_index = builder.add(variables[0], _WORD(step))
        for variable, first, following in zip(variables, firsts, [next_index, *carried], strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(following, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", next_index, _WORD(stop)), start, after)
        builder.position_at_end(after)
        return carried

    def _write_row(self, row: Any) -> list[Any]:
        builder = self._ir
        self._memories = []
        for start, (dtype, row_stride, column_stride) in self._operands:
            row_start = builder.gep(start, [builder.mul(row, _WORD(row_stride))])
            self._memories.append(_Memory(builder, row_start, dtype, column_stride))
        for positions in self._passes:
            self._write_pass(positions)
        return []

    def _write_pass(self, positions: Sequence[int]) -> None:
        sums = [at for at in positions if self._steps[at].function == "sum"]
        per_element = [at for at in positions if not self._steps[at].per_row]
        for at in positions:
            if at not in sums and at not in per_element:
                self._row_values[at] = self._write_step(at, _WORD(0), 1, self._row_values.__getitem__)

        def write_vector(width: int, column: Any, *totals: Any) -> list[Any]:
            values: dict[int, Any] = {}

            def value_of(at: int) -> Any:
                if at in values:
                    return values[at]
                if at in self._row_values:
                    return self._with_lanes(self._row_values[at], [0] * width)
                return self._kept[at].load(column, width)

            for at in per_element:
                values[at] = self._write_step(at, column, width, value_of)
                if at in self._kept:
                    self._kept[at].store(column, values[at])
            padding = [min(lane, width) for lane in range(_LANES)]
            terms = [self._with_lanes(value_of(self._steps[at].arguments[0]), padding) for at in sums]
            return [self._ir.fadd(total, term) for total, term in zip(totals, terms, strict=True)]

        # Sums are taken as in reduction.py: whole vectors, then the rest beside zeros, then the lanes.
        rest = self._columns % _LANES
        whole = self._columns - rest
        totals = [ir.VectorType(_FLOAT, _LANES)(None)] * len(sums)
        totals = self._loop(whole, _LANES, totals, functools.partial(write_vector, _LANES))
        if rest:
            totals = write_vector(rest, _WORD(whole), *totals)
        for at, total in zip(sums, totals, strict=True):
            scalar = lane_sum(self._traced(total)).value
            self._row_values[at] = self._ir.insert_element(ir.VectorType(_FLOAT, 1)(None), scalar, I32(0))

    def _write_step(self, at: int, column: Any, width: int, value_of: Callable[[int], Any]) -> Any:
        """A step's value for `width` columns, from `column` on."""
        step = self._steps[at]
        arguments = [value_of(argument) for argument in step.arguments]
        if step.function == "load":
            return self._memories[step.operand].load(column, width)
        if step.function == "store":
            return self._memories[step.operand].store(column, *arguments)
        return _apply(step.function, [self._traced(argument) for argument in arguments]).value

    def _traced(self, lanes: Any) -> Traced:
        return Traced(self._ir, lanes, Vector(types.float32, lanes.type.count))

    def _with_lanes(self, vector: Any, lanes: list[int]) -> Any:
        """A vector of those lanes. The lane after the last is 0."""
        return self._ir.shuffle_vector(vector, vector.type(None), ir.VectorType(I32, len(lanes))(lanes))


@functools.cache
def _engine() -> Any:
    """It owns the machine code of every generated kernel, for the life of the process."""
    target = llvm.Target.from_triple(TRIPLE)
    machine = target.create_target_machine(CPU_NAME, FEATURE_LIST, opt=2, jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


_addresses: dict[Any, int] = {}  # of the kernels, by all that they know of an op
_generating = threading.Lock()


def _kernel(shape: Shape, layouts: tuple[_Layout | None, ...], steps: tuple[Step, ...]) -> int:
    """The address of a kernel, which is generated on first use."""
    key = shape, layouts, steps
    with _generating:
        if key not in _addresses:
            name = f"minitensor_fused_{len(_addresses)}"
            module = ir.Module()
            module.triple = TRIPLE
            function = ir.Function(module, ir.FunctionType(_WORD, [_WORD, _WORD]), name)
            function.attributes.add("nounwind")
            _KernelWriter(function, shape, layouts, steps).write()
            parsed = llvm.parse_assembly(str(module))
            _engine().add_module(parsed)
            _addresses[key] = _engine().get_function_address(name)
            _engine().remove_module(parsed)  # the machine code stays
        return _addresses[key]


def instruction(op: Op) -> list[int]:
    """The words of a fused op's instruction: its kernel's address, then each operand's address or number."""
    layouts: list[_Layout | None] = []
    words = []
    for operand in op.outputs + op.inputs:
        if isinstance(operand, View):
            layouts.append(_Layout(operand.dtype, *operand.strides))
            words.append(operand.buffer.memory.ctypes.data + operand.offset * operand.dtype.itemsize)
        else:
            layouts.append(None)
            words.append(int(np.float64(operand).view(np.int64)))
    return [_kernel(op.outputs[0].shape, tuple(layouts), op.steps), *words]
