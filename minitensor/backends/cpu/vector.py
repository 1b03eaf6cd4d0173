"""The primitives that kernels are written in: raw pointers, and functions of SIMD vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minitensor.backends.cpu.emitter import I32, VECTOR_BYTES, Emitter, Vector, primitive, vector_among

# Numba gives these their types when it compiles a kernel; to Python they are opaque.
Pointer = Any
Lanes = Any
Scalar = Any
Record = Any

TRANSPOSE_SIDE = 8 if VECTOR_BYTES >= 64 else 4


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


@primitive(lambda address, like: types.CPointer(like))
def pointer(emit: Emitter, address: Any, like: Any) -> Any:
    """An address, or another pointer, as a pointer to scalars of the type of `like`."""
    if address.type.is_pointer:
        return emit.ir.bitcast(address, emit.result)
    return emit.ir.inttoptr(address, emit.result)


@primitive(lambda start, count: start)
def advance(emit: Emitter, start: Any, count: Any) -> Any:
    return emit.ir.gep(start, [count])


@primitive(lambda start: types.int64)
def lane_count(emit: Emitter, start: Any) -> Any:
    return emit.result(Vector(emit.types[0].dtype).count)


@primitive(lambda value, like: like)
def convert(emit: Emitter, value: Any, like: Any) -> Any:
    """The scalar `value` in the type of the scalar `like`."""
    return emit.context.cast(emit.ir, value, *emit.types)


@primitive(lambda value: Vector(value))
def splat(emit: Emitter, value: Any) -> Any:
    return emit.splat(value, emit.result.count)


@primitive(lambda start: Vector(start.dtype))
def zeros_for(emit: Emitter, start: Any) -> Any:
    return emit.result(None)


@primitive(lambda start, at: Vector(start.dtype))
def load(emit: Emitter, start: Any, at: Any) -> Any:
    return emit.ir.load(emit.as_vectors(emit.ir.gep(start, [at]), emit.result.count), align=1)


@primitive(lambda start, at, lanes: types.none)
def store(emit: Emitter, start: Any, at: Any, lanes: Any) -> None:
    emit.ir.store(lanes, emit.as_vectors(emit.ir.gep(start, [at]), lanes.type.count), align=1)


@primitive(lambda start, at: types.none)
def prefetch(emit: Emitter, start: Any, at: Any) -> None:
    """Start bringing an element's cache line into L1. Any address will do: it never faults."""
    address = emit.ir.bitcast(emit.ir.gep(start, [at]), cgutils.voidptr_t)
    emit.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@primitive(lambda start, at, count, rest: rest)
def load_masked(emit: Emitter, start: Any, at: Any, count: Any, rest: Any) -> Any:
    """Read only the first `count` lanes; the others come from the vector `rest`."""
    source = emit.as_vectors(emit.ir.gep(start, [at]), rest.type.count)
    mask = emit.first_lanes(count, rest.type.count)
    return emit.call(f"llvm.masked.load.{_suffix(rest.type)}.p0", rest.type, source, I32(1), mask, rest)


@primitive(lambda start, at, count, lanes: types.none)
def store_masked(emit: Emitter, start: Any, at: Any, count: Any, lanes: Any) -> None:
    target = emit.as_vectors(emit.ir.gep(start, [at]), lanes.type.count)
    mask = emit.first_lanes(count, lanes.type.count)
    emit.call(f"llvm.masked.store.{_suffix(lanes.type)}.p0", ir.VoidType(), lanes, target, I32(1), mask)


@primitive(lambda mask, chosen, other: vector_among(chosen, other))
def select(emit: Emitter, mask: Any, chosen: Any, other: Any) -> Any:
    return emit.ir.select(mask, *emit.widened([chosen, other], first=1))


@primitive(lambda a, b, c: vector_among(a, b, c))
def multiply_add(emit: Emitter, *values: Any) -> Any:
    """a * b + c, as one instruction where the CPU has it."""
    a, b, c = emit.widened(values)
    if not isinstance(vector_among(*emit.types).dtype, types.Float):
        return emit.ir.add(emit.ir.mul(a, b), c)
    return emit.call(f"llvm.fmuladd.{_suffix(emit.result)}", emit.result, a, b, c)


@primitive(lambda lanes: lanes)
def sqrt(emit: Emitter, lanes: Any) -> Any:
    return emit.call(f"llvm.sqrt.{_suffix(emit.result)}", emit.result, lanes)


@primitive(lambda lanes: lanes)
def absolute(emit: Emitter, lanes: Any) -> Any:
    if isinstance(emit.types[0].dtype, types.Float):
        return emit.call(f"llvm.fabs.{_suffix(emit.result)}", emit.result, lanes)
    return emit.call(f"llvm.abs.{_suffix(emit.result)}", emit.result, lanes, cgutils.false_bit)


@primitive(lambda lanes: lanes)
def power_of_two(emit: Emitter, lanes: Any) -> Any:
    """2ⁿ, for float32 whole numbers from −126 to 127. It writes n into the exponent's bits."""
    words = ir.VectorType(I32, emit.result.count)
    biased = emit.ir.add(emit.ir.fptosi(lanes, words), words(127))
    return emit.ir.bitcast(emit.ir.shl(biased, words(23)), emit.result)


@primitive(lambda lanes: lanes)
def exponent(emit: Emitter, lanes: Any) -> Any:
    """floor(log2(x)), for positive, normal float32."""
    words = ir.VectorType(I32, emit.result.count)
    biased = emit.ir.lshr(emit.ir.bitcast(lanes, words), words(23))
    return emit.ir.sitofp(emit.ir.sub(biased, words(127)), emit.result)


@primitive(lambda lanes: lanes.dtype)
def lane_sum(emit: Emitter, lanes: Any) -> Any:
    add = emit.ir.fadd if isinstance(emit.types[0].dtype, types.Float) else emit.ir.add
    while (half := lanes.type.count // 2) > 0:
        low, high = (emit.shuffle(lanes, lanes, list(range(at, at + half))) for at in (0, half))
        lanes = add(low, high)
    return emit.ir.extract_element(lanes, I32(0))


@primitive(lambda a, b, c, d: a)
def lane_sums(emit: Emitter, *vectors: Any) -> Any:
    """Four `lane_sum`s of floats for little more than the price of one, in the first four lanes."""
    count = vectors[0].type.count

    def add_picks(first: Any, second: Any, picks: Sequence[int], offset: int) -> Any:
        """Add each picked lane of the two vectors, laid end to end, to the lane `offset` after it."""
        picked = emit.shuffle(first, second, list(picks))
        partners = emit.shuffle(first, second, [at + offset for at in picks])
        return emit.ir.fadd(picked, partners)

    # Halve each vector down to four lanes. Two more rounds of additions then serve all four vectors.
    fours = []
    for lanes in vectors:
        while (half := lanes.type.count // 2) >= 4:
            lanes = add_picks(lanes, lanes, range(half), half)
        fours.append(lanes)
    low, high = (add_picks(fours[at], fours[at + 1], (0, 1, 4, 5), 2) for at in (0, 2))
    sums = add_picks(low, high, (0, 2, 4, 6), 1)
    return emit.shuffle(sums, sums.type(None), [min(at, 4) for at in range(count)])


@primitive(lambda lanes, at: lanes.dtype)
def lane(emit: Emitter, lanes: Any, at: Any) -> Any:
    return emit.ir.extract_element(lanes, at)


@primitive(lambda mask: types.int64)
def lane_bits(emit: Emitter, mask: Any) -> Any:
    """A comparison's result as an integer, with lane 0 in the lowest bit."""
    return emit.ir.zext(emit.ir.bitcast(mask, ir.IntType(mask.type.count)), emit.result)


@primitive(lambda bits: bits)
def count_ones(emit: Emitter, bits: Any) -> Any:
    return emit.ir.ctpop(bits)


@primitive(lambda source, source_stride, target, target_stride: types.none)
def transpose_block(emit: Emitter, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """Transpose a square of TRANSPOSE_SIDE rows in registers: log2(side) rounds of interleaving."""
    side = TRANSPOSE_SIDE
    half = TRANSPOSE_SIDE // 2

    def row(start: Any, stride: Any, index: int) -> Any:
        return emit.as_vectors(emit.ir.gep(start, [emit.ir.mul(stride, stride.type(index))]), side)

    rows = [emit.ir.load(row(source, source_stride, i), align=1) for i in range(side)]
    interleavings = [[start + i // 2 + i % 2 * side for i in range(side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [emit.shuffle(rows[i], rows[i + half], order) for i in range(half) for order in interleavings]
    for i, lanes in enumerate(rows):
        emit.ir.store(lanes, row(target, target_stride, i), align=1)


@primitive(lambda target, source, nbytes: types.none)
def copy_bytes(emit: Emitter, target: Any, source: Any, nbytes: Any) -> None:
    """memcpy, between two integer addresses."""
    target, source = (emit.ir.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(emit.ir, target, source, nbytes, 1)


@primitive(lambda address, first, second: types.int64)
def call(emit: Emitter, address: Any, *values: Any) -> Any:
    """Call the C function at `address`."""
    function = ir.FunctionType(emit.result, [value.type for value in values])
    return emit.ir.call(emit.ir.inttoptr(address, function.as_pointer()), values)


@primitive(lambda address, first, second, third, fourth: types.none)
def call_on_records(emit: Emitter, address: Any, *records: Any) -> None:
    """Call the C function at `address`, which takes the addresses of records and returns nothing."""
    function = ir.FunctionType(ir.VoidType(), [record.type for record in records])
    emit.ir.call(emit.ir.inttoptr(address, function.as_pointer()), records)
