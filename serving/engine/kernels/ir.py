"""An embedded DSL that generates LLVM IR.

Python runs once, at code generation: `for` unrolls and `if` selects what is emitted, while `for_range` and `if_then`
emit run-time loops and branches. Vectors have 16 lanes, which LLVM splits where registers are narrower.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | int | float"
BinaryOp: TypeAlias = Callable[["Value", "Value"], "Value"]
Vector: Any = ir.VectorType

LANES = 16
CACHE_LINE = 64  # bytes; also the size of a vector of floats
BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, PTR, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
BYTES, SHORTS, INTS, LONGS, HALVES, FLOATS = (Vector(element, LANES) for element in (I8, I16, I32, I64, F16, F32))

_ROUNDING_BIAS = 1.5 * 2**23  # adding it to a small float leaves the nearest integer in the low mantissa bits

_module: ContextVar[Any] = ContextVar("module")
_builder: ContextVar[Any] = ContextVar("builder")


def _get_element_type(dtype: Type) -> Type:
    return getattr(dtype, "element", dtype)


def _make_operator(int_opcode: str, float_opcode: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit_operator(left: "Value", right: Operand) -> "Value":
        if left.type == PTR and int_opcode == "add":
            return Value(_builder.get().gep(left.raw, [as_value(right, I64).raw], source_etype=I8))
        emit = getattr(_builder.get(), float_opcode if left.is_float else int_opcode)
        return Value(emit(left.raw, as_value(right, left.type).raw))

    return emit_operator


def _make_comparison(predicate: str) -> Callable[["Value", Operand], "Value"]:
    def emit_comparison(left: "Value", right: Operand) -> "Value":
        emit = _builder.get().fcmp_ordered if left.is_float else _builder.get().icmp_signed
        return Value(emit(predicate, left.raw, as_value(right, left.type).raw))

    return emit_comparison


class Value:
    """An SSA value. A right operand takes the type of the left operand, and pointer arithmetic is in bytes."""

    def __init__(self, raw: Any) -> None:
        self.raw, self.type = raw, raw.type
        self.is_float = _get_element_type(raw.type) in (F16, F32)

    __add__, __sub__, __mul__ = (_make_operator(opcode, f"f{opcode}") for opcode in ("add", "sub", "mul"))
    __truediv__, __floordiv__, __mod__ = _make_operator("", "fdiv"), _make_operator("udiv"), _make_operator("urem")
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_make_operator, ("and_", "or_", "xor", "shl", "lshr"))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_make_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __bool__(self) -> bool:
        raise TypeError(f"A run-time value of type {self.type} cannot be converted to bool; use `if_then` or `select`")

    def cast(self, dtype: Type, *, signed: bool = True) -> "Value":
        """Convert each lane numerically to the element type of `dtype`."""
        source, target = _get_element_type(self.type), _get_element_type(dtype)
        if self.is_float:
            opcode = {F16: "fptrunc", F32: "fpext"}.get(target, "fptosi")
        elif target == F32:
            opcode = "sitofp"
        else:
            opcode = "trunc" if target.width < source.width else "sext" if signed and source != BOOL else "zext"
        return Value(getattr(_builder.get(), opcode)(self.raw, dtype))

    def bitcast(self, dtype: Type) -> "Value":
        return Value(_builder.get().bitcast(self.raw, dtype))

    def subtract_pointer(self, base: "Value") -> "Value":
        return Value(_builder.get().ptrtoint(self.raw, I64)) - Value(_builder.get().ptrtoint(base.raw, I64))

    def load(self, dtype: Type) -> "Value":
        return Value(_builder.get().load(self.raw, typ=dtype, align=1))

    def store(self, value: "Value") -> None:
        _builder.get().store(value.raw, self.raw, align=1)

    def shuffle(self, indices: Iterable[int], second: "Value | None" = None) -> "Value":
        """Select the lanes at `indices` from the concatenation of this vector and `second`."""
        mask = _make_constant(I32, tuple(indices)).raw
        return Value(_builder.get().shuffle_vector(self.raw, (self if second is None else second).raw, mask))


@cache  # constructing constants would otherwise dominate code generation time
def _make_constant(element_type: Type, lanes: tuple[float, ...]) -> Value:
    return Value(ir.Constant(Vector(element_type, len(lanes)), list(lanes)))


def as_value(operand: Operand, dtype: Type = I64) -> Value:
    """Convert a Python number to a constant of `dtype`, and broadcast a scalar if `dtype` is a vector type."""
    if not isinstance(dtype, Vector):
        return operand if isinstance(operand, Value) else Value(dtype(None if dtype == PTR else operand))
    if not isinstance(operand, Value):
        return _make_constant(dtype.element, (operand,) * dtype.count)
    if isinstance(operand.type, Vector):
        return operand
    first = _builder.get().insert_element(as_value(0, dtype).raw, operand.raw, I32(0))
    return Value(first).shuffle([0] * dtype.count)


def get_lane_indices() -> Value:
    return _make_constant(I32, tuple(range(LANES)))


def call_function(callee: "str | Value", return_type: Type, *arguments: Value) -> Value:
    """Call `callee`, which is a function pointer or the name of an intrinsic or a C function."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    if isinstance(callee, str):
        target = _module.get().globals.get(callee) or ir.Function(_module.get(), signature, callee)
    else:
        target = ir.values.FormattedConstant(signature.as_pointer(), callee.raw.get_reference())
        target.function_type = signature
    return Value(_builder.get().call(target, [argument.raw for argument in arguments]))


def _mangle_type(dtype: Type) -> str:
    prefix = f"v{dtype.count}" if isinstance(dtype, Vector) else ""
    return f"{prefix}{_get_element_type(dtype).intrinsic_name}"


def call_intrinsic(name: str, first: Value, *others: Operand) -> Value:
    """Call the elementwise intrinsic `name`, such as `fma`, `fabs` or `sqrt`."""
    operands = (as_value(operand, first.type) for operand in others)
    return call_function(f"llvm.{name}.{_mangle_type(first.type)}", first.type, first, *operands)


def reduce_lanes(opcode: str, vector: Value) -> Value:
    """Reduce the integer `vector` to a scalar with `opcode`, such as `add`, `or` or `umax`."""
    return call_function(f"llvm.vector.reduce.{opcode}.{_mangle_type(vector.type)}", vector.type.element, vector)


def all_reduce(combine: BinaryOp, vector: Value) -> Value:
    """Reduce `vector` with `combine` in a fixed order, and broadcast the result to all lanes."""
    for distance in (8, 4, 2, 1):
        vector = combine(vector, vector.shuffle(lane ^ distance for lane in range(LANES)))
    return vector


def reduce_vectors(combine: BinaryOp, vectors: Iterator[Value], count: int = LANES) -> Value:
    """Reduce each of 16 `vectors` with `combine`. Lane i of the result is the reduction of vector i."""
    if count == 1:
        return next(vectors)
    left, right = (reduce_vectors(combine, vectors, count // 2) for _ in range(2))
    return combine(*(left.shuffle(range(parity, 2 * LANES, 2), right) for parity in range(2)))


def select(condition: Value, if_true: Value, if_false: Operand) -> Value:
    return Value(_builder.get().select(condition.raw, if_true.raw, as_value(if_false, if_true.type).raw))


def minimum(left: Value, right: Operand) -> Value:
    return select(left < right, left, right)


def maximum(left: Value, right: Operand) -> Value:
    return select(left > right, left, right)


def all_of(first: Value, *others: Value) -> Value:
    return first & all_of(*others) if others else first


def ceil_div(dividend: Value, divisor: Operand) -> Value:
    return (dividend + divisor - 1) // divisor


def split_range(total: Value, index: Value, count: Value) -> tuple[Value, Value]:
    """Split `range(total)` into `count` nearly equal ranges, and return the start and stop of range `index`."""
    return total * index // count, total * (index + 1) // count


def round_to_int(vector: Value) -> Value:
    """Round each lane of `vector` to the nearest integer. Magnitudes must be below 1e6."""
    return (vector + _ROUNDING_BIAS).bitcast(INTS) - as_value(_ROUNDING_BIAS, FLOATS).bitcast(INTS)


def exp2(exponent: Value) -> Value:
    """Return 2 ** `exponent` with a relative error of 3e-6. `exponent` is clamped to [-80, 80]."""
    exponent = minimum(maximum(exponent, -80.0), 80.0)
    biased = exponent + _ROUNDING_BIAS
    fraction = exponent - (biased - _ROUNDING_BIAS)
    polynomial = as_value(0.00133336, FLOATS)
    for coefficient in (0.00961813, 0.05550411, 0.24022651, 0.69314718, 1.0):
        polynomial = call_intrinsic("fma", polynomial, fraction, coefficient)
    return (polynomial.bitcast(INTS) + (biased.bitcast(INTS) << 23)).bitcast(FLOATS)


def pin_register(vector: Value) -> Value:
    """Pass `vector` through an optimization barrier: LLVM cannot reassociate sums across it or reorder barriers."""
    signature = ir.FunctionType(vector.type, [vector.type])
    return Value(_builder.get().asm(signature, "", "=x,0", [vector.raw], side_effect=True))


def prefetch(address: Value, cache_level: int = 1, *, write: bool = False) -> None:
    call_function("llvm.prefetch.p0", VOID, address, *(as_value(n, I32) for n in (int(write), 4 - cache_level, 1)))


def atomic_load(address: Value) -> Value:
    return Value(_builder.get().load_atomic(address.raw, "acquire", 8, typ=I64))


def atomic_fetch_add(address: Value, amount: Operand) -> Value:
    return Value(_builder.get().atomic_rmw("add", address.raw, as_value(amount).raw, "acq_rel"))


def compare_and_swap(address: Value, expected: Value, desired: Value) -> Value:
    """Atomically store `desired` if `address` contains `expected`, and return whether it did."""
    result = _builder.get().cmpxchg(address.raw, expected.raw, desired.raw, "acq_rel", "acquire")
    return Value(_builder.get().extract_value(result, 1))


def alloca(dtype: Type, count: int = 1) -> Value:
    with _builder.get().goto_block(_builder.get().function.entry_basic_block):
        pointer = _builder.get().alloca(dtype, count)
    pointer.type = PTR
    return Value(pointer)


class Variable:
    def __init__(self, initial: Value) -> None:
        self._type, self._address = initial.type, alloca(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._address.load(self._type)

    def set(self, value: Operand) -> None:
        self._address.store(as_value(value, self._type))


class Struct:
    """Emits loads and stores for the fields of the ctypes structure `layout` at `address`."""

    def __init__(self, layout: type[ctypes.Structure], address: Value) -> None:
        self._layout, self.address = layout, address

    def get_address(self, name: str, index: int = 0) -> Value:
        """Return the address of field `name`, or of its element `index` if it is an array."""
        offset: int = getattr(self._layout, name).offset
        return self.address + (offset + index * ctypes.sizeof(self._get_ctype(name)))

    def __getitem__(self, key: str | tuple[str, int]) -> Value:
        name, index = (key, 0) if isinstance(key, str) else key
        return self.get_address(name, index).load(self._get_ir_type(name))

    def __setitem__(self, name: str, value: Operand) -> None:
        self.get_address(name).store(as_value(value, self._get_ir_type(name)))

    def _get_ctype(self, name: str) -> Any:
        ctype: Any = next(field[1] for field in self._layout._fields_ if field[0] == name)
        return ctype._type_ if issubclass(ctype, ctypes.Array) else ctype

    def _get_ir_type(self, name: str) -> Type:
        ctype = self._get_ctype(name)
        return PTR if ctype is ctypes.c_void_p else ir.IntType(8 * ctypes.sizeof(ctype))


@contextmanager
def if_then(condition: Value) -> Iterator[None]:
    with _builder.get().if_then(condition.raw):
        yield


@contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    builder = _builder.get()
    header, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(condition().raw, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(end)


@contextmanager
def for_range(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    index = Variable(as_value(start))
    with while_loop(lambda: index.get() < stop):
        yield index.get()
        index.set(index.get() + step)


def emit_return(result: Operand) -> None:
    builder = _builder.get()
    builder.ret(as_value(result, builder.function.return_value.type).raw)


def define_function(name: str, return_type: Type, parameter_types: Iterable[Type], body: Callable[..., None]) -> Value:
    """Return a pointer to function `name`, calling `body` to emit it unless the module already defines it."""
    if name not in _module.get().globals:
        function = ir.Function(_module.get(), ir.FunctionType(return_type, parameter_types), name)
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())  # the entry block contains only allocas
        builder.branch(start := function.append_basic_block())
        builder.position_at_end(start)
        context_token = _builder.set(builder)
        body(*map(Value, function.args))
        if return_type == VOID:
            builder.ret_void()
        _builder.reset(context_token)
    return Value(ir.values.FormattedConstant(PTR, _module.get().globals[name].get_reference()))


def call_noinline(name: str, body: Callable[..., None], *arguments: Value, return_type: Type = VOID) -> Value:
    """Call `body` as a separate function, so that it can use all registers and is compiled once."""
    function = define_function(name, return_type, [argument.type for argument in arguments], body)
    return call_function(function, return_type, *arguments)


def build_module(define_functions: Callable[[], object]) -> str:
    """Run `define_functions` in a new module, and return the module's textual IR."""
    _module.set(ir.Module())
    define_functions()
    return str(_module.get())
