"""Tensor: NumPy's interface over the op set. There is no autograd."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from minitensor import indexing, trees
from minitensor.backends import (
    composites,
    conversion,
    direct,
    dispatch,
    dtypes,
    products,
    promotion,
    recording,
    selection,
)
from minitensor.backends.conversion import Axes, ShapeLike
from minitensor.backends.dtypes import BOOL, FLOAT64, INT64, DType
from minitensor.backends.memory import View
from minitensor.backends.ops import Operand
from minitensor.checks import unknown, whole_number
from minitensor.tensor_base import TensorBase

Self = TypeVar("Self", bound="Tensor")
# Keys that deepcopy's memo may hold, to convert every tensor in an object as it is copied.
COPY_FLOATS_AS, COPY_TO_BACKEND = "minitensor: float dtype", "minitensor: backend"
_SORTS = ("stable", "quicksort", "mergesort", "heapsort")


def _binary(function: str, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        values = (other, self) if swapped else (self, other)
        view = direct.elementwise(function, values)
        return apply(function, *values) if view is None else wrap(view)

    return method


def _in_place(function: str) -> Callable[[Self, Any], Self]:
    def method(self: Self, other: Any) -> Self:
        if type(self) is Number:  # like the float that it stands for, it is replaced and not changed
            return apply(function, self, other)  # type: ignore[return-value]
        if direct.elementwise(function, (self, other), self.view):
            _note_update(function, self.view, other, stacklevel=3)
        else:
            apply(function, self, other, out=self)
        return self

    return method


class Tensor(TensorBase):
    """An n-dimensional array on the current backend, holding a copy of `data`.

    Floats become float32 unless `dtype="float64"`. Operators, methods and indexing mean what they do
    in NumPy, and slices, `.T` and most reshapes share memory as they do there.
    """

    __slots__ = ()
    is_stand_in = False  # for a Python float or a NumPy array, whose rules for dtypes it follows

    def __init__(self, data: Any, dtype: Any = None) -> None:
        backend = selection.current()
        wanted = None if dtype is None else dtypes.parse(dtype)
        if isinstance(data, Tensor) and data.view.buffer.backend is backend:
            self.view = dispatch.copy(data.view, dtypes.for_data(data.dtype) if wanted is None else wanted)
        elif _lists_recorded_tensors(data):
            self.view = _joined(data, wanted)
        else:
            self.view = dispatch.upload(backend, conversion.to_array(data, wanted))

    def _derived(self, view: View) -> Tensor:
        """The result of a method, which a subclass may want of its own kind."""
        return wrap(view)

    # Copies and views

    def copy(self) -> Tensor:
        """The same values in memory of their own."""
        return self._derived(dispatch.copy(self.view))

    __copy__ = copy

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        dtype = memo.get(COPY_FLOATS_AS, self.dtype) if self.dtype.kind == "f" else self.dtype
        with selection.using(memo.get(COPY_TO_BACKEND, self.view.buffer.backend)):
            return Tensor(self, dtype)

    def __reduce__(self) -> Any:
        raise TypeError("tensors are not pickled: use t.numpy(), or mt.save(layer.state_dict(), path)")

    def astype(self, dtype: Any) -> Tensor:
        """A copy in another dtype."""
        out = dispatch.allocate_like(self.view, self.shape, dtypes.parse(dtype))
        return wrap(dispatch.assign(out, self.view))

    def reshape(self, *shape: ShapeLike) -> Tensor:
        """The same elements under another shape, in which one length may be −1."""
        lengths = conversion.infer_shape(conversion.integers(shape), self.view.shape)
        return self._derived(dispatch.reshape(self.view, lengths))

    def flatten(self) -> Tensor:
        """A copy with one axis."""
        return self.copy().reshape(-1)

    def ravel(self) -> Tensor:
        """The elements along one axis: a view if they lie in row-major order, and otherwise a copy."""
        return self.reshape(-1) if self.view.contiguous else self.flatten()

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Drop the given axes of length 1, or all of them."""
        axes = [a for a in conversion.to_axes(axis, self.ndim) if axis is not None or self.shape[a] == 1]
        if any(self.shape[a] != 1 for a in axes):
            raise ValueError(f"cannot squeeze axis {axis} of shape {self.shape}: its length is not 1")
        return self.reshape([length for a, length in enumerate(self.shape) if a not in axes])

    def transpose(self, *axes: ShapeLike) -> Tensor:
        """A view with the axes in the given order, or reversed."""
        order = conversion.to_axes(conversion.integers(axes), self.ndim) if axes else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ValueError(f"transposing a tensor of shape {self.shape} takes {self.ndim} axes, got {axes}")
        return self._derived(self.view.permuted(order))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """A view with two axes exchanged."""
        first = conversion.to_axis(axis1, self.ndim)
        second = conversion.to_axis(axis2, self.ndim)
        order = list(range(self.ndim))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return self._derived(self.view.transposed())

    # Indexing

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-dimensional tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return self._derived(indexing.select(self.view, self._key(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.update("assign", self.view, self._key(key), _operand(value, self))

    def add_at(self, key: Any, value: Any) -> None:
        """`t[key] += value` where an index may repeat, as `np.add.at` does it."""
        indexing.update("add", self.view, self._key(key), _operand(value, self))

    def _key(self, key: Any) -> list[Any]:
        def item(given: Any) -> Any:
            if isinstance(given, list | tuple | range | np.ndarray):
                array = conversion.to_array(given, None if np.size(given) else INT64)
                return recording.constant(self.view.buffer.backend, array)
            return given.view if isinstance(given, Tensor) else given

        return [item(given) for given in (key if isinstance(key, tuple) else (key,))]

    # Arithmetic

    __add__, __radd__, __iadd__ = _binary("add"), _binary("add", True), _in_place("add")
    __sub__, __rsub__, __isub__ = _binary("subtract"), _binary("subtract", True), _in_place("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply"), _binary("multiply", True), _in_place("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder"), _binary("remainder", True), _in_place("remainder")
    __rpow__, __ipow__ = _binary("power", True), _in_place("power")
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else apply("equal", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else apply("not_equal", self, other)

    def __pow__(self, exponent: Any) -> Tensor:
        if isinstance(exponent, int) and exponent < 0 and self.dtype.kind != "f":
            raise ValueError(f"cannot raise a {self.dtype} tensor to the negative power {exponent}")
        squares = isinstance(exponent, int | float) and exponent == 2 and self.dtype.kind == "f"
        return self * self if squares else apply("power", self, exponent)

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __pos__(self) -> Tensor:
        return apply("copy", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return self ^ (True if self.dtype == BOOL else 255 if self.dtype == dtypes.UINT8 else -1)

    def __matmul__(self, other: Any) -> Tensor:
        return wrap(products.matmul(self.view, as_tensor(other, self).view))

    def __rmatmul__(self, other: Any) -> Tensor:
        return as_tensor(other, like=self) @ self

    def __imatmul__(self: Self, other: Any) -> Self:
        self[...] = self @ other
        return self

    def dot(self, other: Any) -> Tensor:
        """NumPy's `dot`: `*` with a scalar, and `@` with a vector or a matrix."""
        if not self.shape or np.isscalar(other):
            return apply("multiply", self, other)
        right = as_tensor(other, like=self)
        if not right.shape:
            return apply("multiply", self, other)
        return (
            self @ other if right.ndim <= 2 else wrap(products.dot(as_tensor(self, right).view, right.view))
        )

    def round(self, decimals: int = 0) -> Tensor:
        """Each element rounded to that many decimal places. A half goes to the even neighbour."""
        decimals = whole_number("decimals", decimals, least=-300)
        if self.dtype.kind != "f":
            return self.copy() if decimals >= 0 else self.astype(FLOAT64).round(decimals).astype(self.dtype)
        if decimals:
            scale = 10.0 ** min(abs(decimals), 300)
            return (self * scale).round() / scale if decimals > 0 else (self / scale).round() * scale
        # From `whole` on, floats have no fraction. So adding it makes the hardware round, half to even.
        whole = 1 / float(np.finfo(self.view.dtype).eps)
        magnitude = abs(self)
        rounded = ((magnitude + whole) - whole) * apply("sign", self)
        return apply("where", magnitude < whole, rounded, self)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """Each element limited to [min, max]. A bound of None is no bound."""
        if min is None:
            return self.copy() if max is None else apply("minimum", self, max)
        return apply("maximum", self, min) if max is None else apply("clip", self, min, max)

    # Reductions

    def _reduce(self, function: str, axis: Axes, keepdims: bool) -> Tensor:
        view = self.view
        axes = conversion.to_axes(axis, len(view.shape))
        reduced = composites.prod(view, axes) if function == "prod" else dispatch.reduce(function, view, axes)
        result = self._derived(reduced)
        return result.reshape(conversion.with_ones_at(view.shape, axes)) if keepdims else result

    def _count(self, axis: Axes) -> int:
        if axis is None:
            return self.size
        return math.prod(self.shape[a] for a in conversion.to_axes(axis, self.ndim))

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The sum over the given axes, or over all. The elements and the result take `dtype`, if given."""
        if dtype is not None:
            return self.astype(dtype).sum(axis, keepdims=keepdims).astype(dtype)
        if not keepdims and (view := direct.reduce("sum", self.view, conversion.to_axes(axis, self.ndim))):
            return self._derived(view)
        return self._reduce("sum", axis, keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The product over the given axes, or over all."""
        if dtype is not None:
            return self.astype(dtype).prod(axis, keepdims=keepdims).astype(dtype)
        return self._reduce("prod", axis, keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The mean over the given axes, or over all."""
        mean = self.sum(axis, dtype, keepdims=keepdims) / self._count(axis)
        return mean if dtype is None else mean.astype(dtype)

    def var(self, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The sum of squared deviations from the mean, divided by n − ddof."""
        deviation = self - self.mean(axis, keepdims=True)
        return (deviation * deviation).sum(axis, keepdims=keepdims) / max(self._count(axis) - ddof, 0)

    def std(self, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The square root of `var`."""
        return apply("sqrt", self.var(axis, keepdims=keepdims, ddof=ddof))

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The largest element over the given axes, or over all."""
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The smallest element over the given axes, or over all."""
        return self._reduce("min", axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the largest element along an axis, or in the flattened tensor."""
        return self._reduce("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the smallest element along an axis, or in the flattened tensor."""
        return self._reduce("argmin", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether any element is non-zero, over the given axes or over all."""
        return (self != 0).sum(axis, keepdims=keepdims) > 0

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether every element is non-zero, over the given axes or over all."""
        return (self == 0).sum(axis, keepdims=keepdims) == 0

    def _along(self, axis: int | None) -> tuple[View, int]:
        """A view and one of its axes. With no axis given, or none to give, the view is flat."""
        view = self.ravel().view if axis is None or not self.shape else self.view
        return view, 0 if axis is None else conversion.to_axis(axis, len(view.shape))

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """The running sums along an axis, or of the flattened tensor."""
        if dtype is not None:
            return self.astype(dtype).cumsum(axis).astype(dtype)
        return self._derived(composites.cumsum(*self._along(axis)))

    def argsort(
        self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
    ) -> Tensor:
        """The indices that sort along an axis, or the flattened tensor. NaNs go last.

        Ties always keep their order, whatever `kind` and `stable` ask for.
        """
        if kind not in (None, *_SORTS):
            raise unknown("kind of sort", kind, _SORTS)
        return self._derived(composites.argsort(*self._along(axis)))


class Number(Tensor):
    """A Python float inside a captured function: a float64 scalar that, like a float, widens nothing."""

    __slots__ = ()
    is_stand_in = True


class ArrayArgument(Tensor):
    """A NumPy array inside a captured function, with all of its digits.

    Among arrays and numbers it computes in float64, as NumPy does. It becomes float32 where an array would:
    on meeting a float32 tensor, a layer or a function.
    """

    __slots__ = ()
    is_stand_in = True

    @property
    def dtype(self) -> DType:
        """What it becomes as a tensor."""
        return dtypes.for_data(self.view.dtype)

    def _derived(self, view: View) -> Tensor:
        return wrap(view, ArrayArgument)

    def __matmul__(self, other: Any) -> Tensor:
        if is_true_tensor(other):
            return as_tensor(self, like=other) @ as_tensor(other)
        return self._derived(products.matmul(self.view, _exact(other, self).view))

    def __rmatmul__(self, other: Any) -> Tensor:
        if is_true_tensor(other):
            return as_tensor(other) @ as_tensor(self, like=other)
        return self._derived(products.matmul(_exact(other, self).view, self.view))


def is_true_tensor(value: Any) -> bool:
    """Whether it would be a tensor in eager code too."""
    return isinstance(value, Tensor) and not value.is_stand_in


def _exact(value: Any, like: Tensor) -> Tensor:
    """An array, a list or an array argument as a plain tensor, with floats in float64."""
    if isinstance(value, Tensor):
        return wrap(value.view)
    if _lists_recorded_tensors(value):
        return wrap(_joined(value, FLOAT64))
    array = conversion.to_array(value, FLOAT64 if np.asarray(value).dtype.kind == "f" else None)
    return wrap(recording.constant(like.view.buffer.backend, array))


def _lists_recorded_tensors(data: Any) -> bool:
    """Whether it is a list that NumPy cannot read, such as a captured function's list of floats."""
    if not isinstance(data, (list, tuple)) or recording.active() is None:
        return False
    return any(isinstance(node, Tensor) for node in trees.nodes(data))


def _joined(rows: Any, dtype: DType | None) -> View:
    """Nested lists of tensors and numbers as one view, made by recorded ops."""
    parts = [Tensor(row, dtype) for row in rows]
    if len({part.shape for part in parts}) > 1:
        raise ValueError("cannot make a tensor from rows of different lengths")
    common = functools.reduce(dtypes.promote, [part.dtype for part in parts])
    joined = recording.allocate(selection.current(), (len(parts), *parts[0].shape), common)
    for at, part in enumerate(parts):
        dispatch.assign(joined.sliced([at]), part.view)
    return joined


def wrap(view: View, kind: type[Tensor] = Tensor) -> Tensor:
    """A tensor over `view`, with no copy."""
    tensor = object.__new__(kind)
    tensor.view = view
    return tensor


def as_tensor(value: Any, like: Tensor | None = None) -> Tensor:
    """`value` itself if it is a Tensor; otherwise a constant beside `like`, as precise as it."""
    if isinstance(value, Tensor) and not value.is_stand_in:
        return value
    is_like_precise = like is not None and like.view.dtype == FLOAT64 and not isinstance(like, Number)
    if isinstance(value, ArrayArgument):
        return wrap(value.view if is_like_precise else dispatch.cast(value.view, value.dtype))
    if like is None or isinstance(value, Number):
        return Tensor(value)
    if _lists_recorded_tensors(value):
        return Tensor(value, FLOAT64 if is_like_precise else None)
    precise = is_like_precise and np.asarray(value).dtype.kind == "f"
    array = conversion.to_array(value, FLOAT64 if precise else None)
    return wrap(recording.constant(like.view.buffer.backend, array))


def _operand(value: Any, like: Tensor) -> Operand:
    if isinstance(value, Tensor):
        return value.view
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    return value if type(value) in (bool, int, float) else as_tensor(value, like).view


def _most_precise(values: tuple[Any, ...]) -> Tensor:
    """The tensor that constants among `values` should be like."""
    like = None
    for value in values:
        if isinstance(value, Tensor) and (
            like is None or (value.dtype == FLOAT64 and type(value) is not Number)
        ):
            like = value
    assert like is not None
    return like


def _kind(value: Any, operand: Operand) -> str:
    """What `map_dtypes` needs to know of an operand."""
    if type(value) is Number:
        return "float"
    return operand.buffer.dtype.char if type(operand) is View else type(operand).__name__


def _apply_to_arrays(function: str, values: tuple[Any, ...], out: Tensor | None) -> Tensor:
    """`apply`, where some of the values are array arguments."""
    tensors = tuple(filter(is_true_tensor, values))
    if tensors and not isinstance(out, ArrayArgument):
        like = _most_precise(tensors)
        values = tuple(as_tensor(x, like) if isinstance(x, ArrayArgument) else x for x in values)
        return apply(function, *values, out=out)
    like = _most_precise(values)
    exact = [x if np.isscalar(x) or isinstance(x, Number) else _exact(x, like) for x in values]
    if out is not None:
        apply(function, *exact, out=wrap(out.view))
        return out
    operands = [_operand(value, like) for value in exact]
    kinds = tuple(map(_kind, exact, operands))
    result, dtype = promotion.map_dtypes(function, kinds)
    if result.kind == "f" and dtype == FLOAT64:  # NumPy's floats from integers are float64
        result = FLOAT64
    return wrap(dispatch.map_new(result, function, dtype, *operands), ArrayArgument)


def _note_update(function: str, out: View, term: Any, stacklevel: int) -> None:
    """Count an in-place operation as an assignment, and warn if it broadcast a term over a gradient."""
    dispatch.note_assignment(out)
    if out.buffer.write_flag is None or function not in ("add", "subtract"):
        return
    term = term.view if isinstance(term, Tensor) else term
    if isinstance(term, View) and term.shape != out.shape and term.size < out.size:
        warnings.warn(
            f"a tensor of shape {term.shape} was added to a gradient of shape {out.shape}, so several "
            "elements got the same value. If the input may have no batch axis, reshape it to "
            "(-1, features) before sum(axis=0)",
            stacklevel=stacklevel,
        )


def apply(function: str, *values: Any, out: Tensor | None = None) -> Tensor:
    """One of the op set's map functions, with broadcasting and dtype promotion."""
    if out is None and (view := direct.elementwise(function, values)):
        return wrap(view)
    if ArrayArgument in map(type, values):
        return _apply_to_arrays(function, values, out)
    like = _most_precise(values)
    operands = [_operand(value, like) for value in values]
    kinds = tuple(map(_kind, values, operands))
    result, dtype = promotion.map_dtypes(function, kinds)
    if out is None:
        is_number = result == FLOAT64 and promotion.NUMBER_KINDS.issuperset(kinds)
        return wrap(dispatch.map_new(result, function, dtype, *operands), Number if is_number else Tensor)
    if not np.can_cast(result, out.dtype, "same_kind"):
        raise TypeError(f"cannot store a {result} result in a {out.dtype} tensor: convert it with astype()")
    for operand in operands:
        if isinstance(operand, View):
            operand.broadcast(out.shape)  # raises if it does not fit
    dispatch.map_into(out.view, function, dtype, *operands)
    _note_update(function, out.view, operands[-1], stacklevel=4)
    return out
