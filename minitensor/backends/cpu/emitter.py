"""A SIMD `Vector` type whose operators and primitives emit LLVM instructions.

A `Vector` is two registers wide on whatever CPU compiles it, so the same kernels serve AVX-512, AVX2,
SSE and NEON. It takes Python's arithmetic and comparison operators lane by lane, with a scalar standing
for itself in every lane. A comparison gives a mask for `select`.

Code on vectors reaches LLVM in two ways: Numba compiles it, or Python runs it on `Traced` vectors.
Both emit the same instructions, which is why generated kernels give the bits that the general ones do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

TRIPLE, CPU_NAME, FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = FEATURE_LIST.split(",")
VECTOR_BYTES = 2 * (64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16)
REGISTERS = 32 if "+avx512f" in _FEATURES or TRIPLE.startswith(("aarch64", "arm64")) else 16
I32 = ir.IntType(32)
_DEFINITIONS: dict[Any, tuple[Callable[..., Any], Callable[..., Any]]] = {}  # see `_register`


def describe_target() -> str:
    notable = ("sse4.2", "avx", "avx2", "fma", "avx512f", "neon", "sve")
    present = " ".join(name for name in notable if f"+{name}" in _FEATURES) or "baseline"
    return f"{CPU_NAME}, {present}; kernels use {VECTOR_BYTES * 4}-bit registers"


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}x{self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


class Emitter:
    """An IR builder that knows the Numba types of the call being compiled."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context = context
        self.ir = builder
        self.types = signature.args
        self.result = context.get_value_type(signature.return_type)

    def call(self, name: str, result: Any, *values: Any) -> Any:
        declared = ir.FunctionType(result, [value.type for value in values])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, declared, name), values)

    def shuffle(self, first: Any, second: Any, order: Sequence[int]) -> Any:
        return self.ir.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))

    def splat(self, value: Any, count: int) -> Any:
        one = self.ir.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
        return self.shuffle(one, one, [0] * count)

    def widened(self, values: Sequence[Any], first: int = 0) -> list[Any]:
        """The arguments from `first` on, with scalars spread to match the vector among them."""
        vector = vector_among(*self.types[first:])
        return [
            value
            if isinstance(kind, Vector)
            else self.splat(self.context.cast(self.ir, value, kind, vector.dtype), vector.count)
            for value, kind in zip(values, self.types[first:], strict=True)
        ]

    def as_vectors(self, start: Any, count: int) -> Any:
        lane = self.context.get_value_type(self.types[0].dtype)
        return self.ir.bitcast(start, ir.VectorType(lane, count).as_pointer())

    def first_lanes(self, wanted: Any, count: int) -> Any:
        positions = ir.Constant(ir.VectorType(I32, count), list(range(count)))
        return self.ir.icmp_signed("<", positions, self.splat(self.ir.trunc(wanted, I32), count))


def vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


class Traced:
    """A vector in a function that `builder` is writing. Operators and primitives on it add instructions."""

    def __init__(self, builder: Any, value: Any, kind: Vector) -> None:
        self.builder = builder
        self.value = value
        self.kind = kind

    def constant(self, number: float) -> Traced:
        """A vector like this one, with that number in every lane."""
        return Traced(self.builder, _constant(self.value.type, float(number)), self.kind)


@functools.cache  # a constant is slow to write out, and llvmlite keeps the text
def _constant(vector_type: Any, number: float) -> Any:
    return vector_type([vector_type.element(number)] * vector_type.count)


def _trace(name: Any, *values: Any) -> Traced:
    """Apply a primitive or an operator to `Traced` vectors of floats, their masks, and Python numbers."""
    result_of, emit = _DEFINITIONS[name]
    like = next(x for x in values if isinstance(x, Traced) and x.kind.dtype != types.boolean)
    vectors = [x if isinstance(x, Traced) else like.constant(x) for x in values]
    kinds = [x.kind for x in vectors]
    signature = result_of(*kinds)(*kinds)
    value = emit(Emitter(cpu_target.target_context, like.builder, signature), *(x.value for x in vectors))
    return Traced(like.builder, value, signature.return_type)


def _register(name: Any, result_of: Callable[..., Any], emit: Callable[..., Any], *accepts: Any) -> None:
    """Teach Numba the function `name`: `result_of` gives its result type, and `emit` its instructions."""

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        value = emit(Emitter(context, builder, signature), *values)
        return context.get_dummy_value() if value is None else value

    _DEFINITIONS[name] = result_of, emit
    type_callable(name)(lambda _: result_of)
    lower_builtin(name, *accepts)(lower)


def primitive(result_of: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare a function that kernels can call. `result_of` maps its argument types to its result's."""

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)
        def name(*values: Any) -> Traced:
            return _trace(name, *values)

        _register(name, result_of, emit, types.VarArg(types.Any))
        return name

    return declare


def _overload(python: Any, result_of: Callable[[Vector], Vector], on_floats: Any, on_integers: Any) -> None:
    def typer(a: Any, b: Any) -> Any:
        vector = vector_among(a, b)
        return vector and result_of(vector)

    def emit(emitter: Emitter, *values: Any) -> Any:
        floats = isinstance(vector_among(*emitter.types).dtype, types.Float)
        return (on_floats if floats else on_integers)(emitter.ir, *emitter.widened(values))

    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        _register(python, typer, emit, *pair)
    setattr(Traced, f"__{python.__name__}__", lambda a, b: _trace(python, a, b))
    setattr(Traced, f"__r{python.__name__}__", lambda a, b: _trace(python, b, a))


def _overload_comparison(python: Any, symbol: str) -> None:
    with_nan = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    _overload(
        python,
        lambda vector: Vector(types.boolean, vector.count),
        lambda builder, a, b: with_nan(builder, symbol, a, b),
        lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    )


_overload(operator.add, lambda vector: vector, ir.IRBuilder.fadd, ir.IRBuilder.add)
_overload(operator.sub, lambda vector: vector, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_overload(operator.mul, lambda vector: vector, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_overload(operator.truediv, lambda vector: vector, ir.IRBuilder.fdiv, ir.IRBuilder.sdiv)
_overload_comparison(operator.lt, "<")
_overload_comparison(operator.le, "<=")
_overload_comparison(operator.gt, ">")
_overload_comparison(operator.eq, "==")
_overload_comparison(operator.ne, "!=")
