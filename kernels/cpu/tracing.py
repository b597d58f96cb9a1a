"""Tiles of vector registers as a Numba type, and `inline`, which defines functions of them.

An `inline` function runs once, as plain Python, while its caller compiles, and each operation in it emits
instructions. So its `for` loops unroll, its `if` statements choose on constants, and it costs no compile of its own.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastbin.kernels.cpu.target import LANES

DType = Any
"""One of Numba's number types, whose common base class declares neither width nor sign."""
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    """Where the function that is being compiled takes its next instruction."""
    return _builder.get()


def llvm_type(dtype: DType, lanes: int = 0) -> ir.Type:
    """One number, or with `lanes` a vector. Truths in a tile are 32 equal bits."""
    if lanes:
        return ir.VectorType(llvm_type(types.int32 if dtype == types.boolean else dtype), lanes)
    return cpu_target.target_context.get_value_type(dtype)


class TileType(types.Type):
    """`rows` x `lanes` numbers. A column has one lane, and each of its numbers fills a register."""

    def __init__(self, dtype: DType, rows: int, lanes: int) -> None:
        if lanes != 1 and lanes % LANES:
            raise TypeError(f"A tile has one lane or a multiple of {LANES}, not {lanes}.")
        self.dtype, self.rows, self.lanes = dtype, rows, lanes
        self.shape = rows, max(lanes // LANES, 1)
        super().__init__(f"Tile({dtype}, {rows}, {lanes})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(llvm_type(tile.dtype, LANES), tile.shape[0] * tile.shape[1]))


class Value:
    """A tile, or with no lanes a scalar, inside an `inline` function. `parts` holds its registers, row by row."""

    __array_ufunc__ = None

    def __init__(self, dtype: DType, lanes: int, parts: Any) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.parts = np.array(parts, object, ndmin=2)
        self.rows = len(self.parts)

    @property
    def only(self) -> ir.Value:
        return self.parts.item()

    @property
    def type(self) -> types.Type:
        return TileType(self.dtype, self.rows, self.lanes) if self.lanes else self.dtype

    def __bool__(self) -> bool:
        raise TypeError("An inline function cannot branch on a value. Use `select` or `when`.")

    if TYPE_CHECKING:  # `define_operator` adds them

        def _binary(self, other: Any) -> "Value": ...
        def _unary(self) -> "Value": ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _binary  # type: ignore[assignment]
        __neg__ = __invert__ = _unary


@dataclass
class Memory:
    """An array's or a pointer's elements, in the order in which they lie."""

    dtype: DType
    pointer: ir.Value

    @property
    def type(self) -> types.Type:
        return types.CPointer(self.dtype)


def _unpack(kind: Any, value: ir.Value) -> Any:
    b = builder()
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, types.NumberClass):
        return kind.instance_type
    if isinstance(kind, TileType):
        parts = np.array(cgutils.unpack_tuple(b, value), object)
        return Value(kind.dtype, kind.lanes, parts.reshape(kind.shape))
    if isinstance(kind, types.Array):
        return Memory(kind.dtype, cpu_target.target_context.make_array(kind)(cpu_target.target_context, b, value).data)
    if isinstance(kind, types.CPointer):
        return Memory(kind.dtype, value)
    if isinstance(kind, types.BaseTuple):
        fields: Any = kind
        items = [_unpack(item, b.extract_value(value, number)) for number, item in enumerate(fields)]
        return fields.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else tuple(items)
    return Value(kind, 0, value)


def _pack(result: Any) -> tuple[types.Type, ir.Value]:
    context = cpu_target.target_context
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, tuple):
        kinds, values = zip(*map(_pack, result), strict=True)
        kind = types.BaseTuple.from_types(kinds, type(result))
        return kind, context.make_tuple(builder(), kind, values)
    if isinstance(result, Memory):
        return result.type, result.pointer
    return result.type, cgutils.pack_array(builder(), list(result.parts.flat)) if result.lanes else result.only


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    """Let inline functions write into this builder."""
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)


def _emit(function: Callable, into: ir.IRBuilder, kinds: Any, values: Any) -> tuple[types.Type, ir.Value]:
    with emitting(into):
        return _pack(function(*map(_unpack, kinds, values)))


@functools.cache
def _result_type(function: Callable, kinds: tuple[types.Type, ...]) -> types.Type:
    """Found by tracing into a module that is thrown away."""
    inputs = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), inputs), "trial")
    return _emit(function, ir.IRBuilder(trial.append_basic_block()), kinds, trial.args)[0]


def inline(function: Callable) -> Any:
    """Make `function` callable from Numba code and from other inline functions.

    Scalars and tiles arrive as `Value`, arrays and pointers as `Memory`; global constants and None arrive as they are.
    """
    parameters = inspect.signature(function)

    def typer(_: Any, *given: Any, **named: Any) -> Any:
        bound = parameters.bind(*given, **named)
        bound.apply_defaults()
        kinds = tuple(
            kind if isinstance(kind, types.Type) else types.none if kind is None else types.literal(kind)
            for kind in bound.args
        )
        return _result_type(function, kinds)(*kinds), lambda _, b, __, values: _emit(function, b, kinds, values)[1]

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_ONLY)
    typer.__signature__ = parameters.replace(parameters=[context, *parameters.parameters.values()])  # type: ignore[attr-defined]
    typer.__name__, typer.__doc__ = function.__name__, function.__doc__
    both = intrinsic(prefer_literal=True)(typer)
    both.__class__ = type("Inline", (type(both),), {"__call__": staticmethod(function)})
    return both


def define_operator(name: str, function: Callable) -> None:
    """Give values and tiles the operator of this name in `operator`, with its reflected and in-place forms."""
    unary = len(inspect.signature(function).parameters) == 1
    setattr(Value, f"__{name}__", function)
    if hasattr(int, f"__r{name}__"):
        setattr(Value, f"__r{name}__", lambda right, left: function(left, right))

    def result(*kinds: types.Type) -> types.Type | None:
        return _result_type(function, kinds) if any(isinstance(kind, TileType) for kind in kinds) else None

    def lower(_: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _emit(function, b, signature.args, values)[1]

    scalars = (types.Number, types.Boolean)
    pairs = [(TileType, TileType), *((TileType, s) for s in scalars), *((s, TileType) for s in scalars)]
    for form in filter(None, (getattr(operator, f"__{prefix}{name}__", None) for prefix in ("", "i"))):
        type_callable(form)(lambda _: (lambda x: result(x)) if unary else (lambda x, y: result(x, y)))
        for operands in [(TileType,)] if unary else pairs:
            lower_builtin(form, *operands)(lower)
