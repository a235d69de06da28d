"""The numba types behind `SimdVector` and `SimdPointer`, and their operations as LLVM code."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import (
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from simstudy.numerics.compiler import create_intrinsic_type
from simstudy.numerics.simd import (
    CACHE_LINE_BYTES,
    LANE_COUNT,
    broadcast,
    select_max,
    split_memory,
    sum_lanes,
    to_aligned_pointer,
    to_pointer,
)

# Within it, products of results of `exp` stay finite and clear of slow denormal numbers.
_MAX_EXPONENT = 200.0
_TAYLOR_DEGREE, _ATANH_DEGREE = 11, 19
_DOUBLES = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_INTEGERS = ir.VectorType(ir.IntType(64), LANE_COUNT)
_SHORT_INTEGERS = ir.VectorType(ir.IntType(32), LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if other == types.float64 else None


class _PointerType(types.Type):  # type: ignore[misc]
    pass


_VECTOR, _POINTER = _VectorType("SimdVector"), _PointerType("SimdPointer")
register_model(_VectorType)(partial(models.PrimitiveModel, be_type=_DOUBLES))
register_model(_PointerType)(partial(models.PrimitiveModel, be_type=_DOUBLES.as_pointer()))


@lower_cast(types.Float, _VectorType)  # type: ignore[untyped-decorator]
def _emit_broadcast(_context: Any, builder: Any, _source: Any, _target: Any, value: Any) -> Any:
    first = builder.insert_element(_DOUBLES(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))


def _register_operation(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """Overload `function` for `signature`. `emit` gets an LLVM builder and the arguments."""

    def match_signature(context: Any, *given: Any) -> Any:
        is_simd = any(argument in (_VECTOR, _POINTER) for argument in given)
        pairs = zip(given, signature.args, strict=True)
        return signature if is_simd and all(context.can_convert(*pair) for pair in pairs) else None

    type_callable(function)(
        lambda context: {
            1: lambda a: match_signature(context, a),
            2: lambda a, b: match_signature(context, a, b),
            3: lambda a, b, c: match_signature(context, a, b, c),
        }[len(signature.args)]
    )
    lower_builtin(function, *signature.args)(
        lambda _context, builder, _signature, arguments: emit(builder, *arguments)
    )


def _call_llvm(name: str, builder: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(_DOUBLES, [argument.type for argument in arguments])
    symbol = f"llvm.{name}.v{LANE_COUNT}f64"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, symbol), arguments
    )


def _make_constant(value: float) -> Any:
    return _DOUBLES([value] * LANE_COUNT)


def _emit_exp(builder: Any, x: Any) -> Any:
    """Compute exp(r) 2^n with a Taylor series in r: 0 below -`_MAX_EXPONENT`, and flat above it."""
    multiply_add, limit = partial(_call_llvm, "fmuladd", builder), _make_constant(_MAX_EXPONENT)
    capped = builder.select(builder.fcmp_ordered(">", x, limit), limit, x)
    rounder = _make_constant(1.5 * 2**52 + 1023)  # adding it leaves n + 1023 in the lowest bits
    shifted = multiply_add(capped, _make_constant(1 / math.log(2)), rounder)
    remainder = multiply_add(builder.fsub(shifted, rounder), _make_constant(-math.log(2)), capped)
    series = _make_constant(1 / math.factorial(_TAYLOR_DEGREE))
    for power in reversed(range(_TAYLOR_DEGREE)):
        series = multiply_add(series, remainder, _make_constant(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, _INTEGERS), _INTEGERS([52] * LANE_COUNT))
    result = builder.fmul(series, builder.bitcast(exponent, _DOUBLES))
    underflows = builder.fcmp_ordered("<", x, builder.fneg(limit))
    return builder.select(underflows, _make_constant(0.0), result)


def _emit_log(builder: Any, x: Any) -> Any:
    """Compute log(m) + n log(2) with a series in (m - 1) / (m + 1); NaN unless 0 < x < infinity."""
    multiply_add, bits = partial(_call_llvm, "fmuladd", builder), builder.bitcast(x, _INTEGERS)
    shift, root_half = _INTEGERS([52] * LANE_COUNT), _make_constant(math.sqrt(0.5))
    exponent = builder.ashr(builder.sub(bits, builder.bitcast(root_half, _INTEGERS)), shift)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _DOUBLES)
    one = _make_constant(1.0)
    ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    square, series = builder.fmul(ratio, ratio), _make_constant(0.0)
    for power in range(_ATANH_DEGREE, 0, -2):
        series = multiply_add(series, square, _make_constant(2 / power))
    count = builder.sitofp(builder.trunc(exponent, _SHORT_INTEGERS), _DOUBLES)
    result = multiply_add(count, _make_constant(math.log(2)), builder.fmul(series, ratio))
    is_valid = builder.and_(
        builder.fcmp_ordered(">=", x, _make_constant(sys.float_info.min)),
        builder.fcmp_ordered("<", x, _make_constant(math.inf)),
    )
    return builder.select(is_valid, result, _make_constant(math.nan))


def _emit_erfc(builder: Any, x: Any) -> Any:
    """Call the C library for each lane."""
    signature = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()])
    function = cgutils.get_or_insert_function(builder.module, signature, "erfc")
    for lane in map(ir.IntType(32), range(LANE_COUNT)):
        value = builder.call(function, [builder.extract_element(x, lane)])
        x = builder.insert_element(x, value, lane)
    return x


def _emit_store(builder: Any, pointer: Any, index: Any, value: Any) -> Any:
    builder.store(value, builder.gep(pointer, [index]), align=8)
    return cgutils.voidptr_t(None)


def _emit_arithmetic(instruction: str, builder: Any, a: Any, b: Any) -> Any:
    return getattr(builder, instruction)(a, b, flags=("contract",))


def _emit_greater(builder: Any, a: Any, b: Any) -> Any:
    """Give 1 where a > b and 0 elsewhere, as a mask to multiply by."""
    return builder.uitofp(builder.fcmp_ordered(">", a, b), _DOUBLES)


_UNARY, _BINARY = _VECTOR(_VECTOR), _VECTOR(_VECTOR, _VECTOR)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _register_operation(_operator, _BINARY, partial(_emit_arithmetic, _instruction))
_register_operation(operator.neg, _UNARY, ir.IRBuilder.fneg)
_register_operation(operator.gt, _BINARY, _emit_greater)
_register_operation(math.exp, _UNARY, _emit_exp)
_register_operation(math.log, _UNARY, _emit_log)
_register_operation(math.erfc, _UNARY, _emit_erfc)
_register_operation(math.sqrt, _UNARY, partial(_call_llvm, "sqrt"))
_register_operation(math.copysign, _BINARY, partial(_call_llvm, "copysign"))
_register_operation(operator.setitem, types.none(_POINTER, types.intp, _VECTOR), _emit_store)
_register_operation(
    operator.add,
    _POINTER(_POINTER, types.intp),
    lambda builder, pointer, offset: builder.gep(pointer, [offset]),
)
_register_operation(
    operator.getitem,
    _VECTOR(_POINTER, types.intp),
    lambda builder, pointer, index: builder.load(builder.gep(pointer, [index]), align=8),
)


def _type_to_pointer(_context: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(data, _DOUBLES.as_pointer())

    return _POINTER(array), emit


def _type_to_aligned_pointer(_context: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.ptrtoint(data, cgutils.intp_t)
        padding = builder.and_(builder.neg(address), address.type(CACHE_LINE_BYTES - 1))
        return cgutils.pointer_add(builder, data, padding, _DOUBLES.as_pointer())

    return _POINTER(array), emit


def _type_split_memory(_context: Any, fields: Any, array: Any) -> Any:
    result = types.NamedUniTuple(
        _POINTER, len(fields.instance_class._fields), fields.instance_class
    )

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        memory = context.make_array(array)(context, builder, arguments[1])
        start = builder.bitcast(memory.data, _DOUBLES.as_pointer())
        stride = builder.extract_value(memory.shape, 1)
        offsets = (builder.mul(stride, stride.type(index)) for index in range(len(result)))
        return context.make_tuple(builder, result, [builder.gep(start, [x]) for x in offsets])

    return result(fields, array), emit


def _type_select_max(_context: Any, _a: Any, _b: Any) -> Any:
    return _BINARY, lambda _c, builder, _s, x: builder.select(builder.fcmp_ordered(">", *x), *x)


def _type_broadcast(_context: Any, _value: Any) -> Any:
    return _UNARY, lambda _c, _builder, _s, arguments: arguments[0]


def _type_sum_lanes(_context: Any, _vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        indices = map(ir.IntType(32), range(LANE_COUNT))
        return reduce(builder.fadd, [builder.extract_element(arguments[0], x) for x in indices])

    return types.float64(_VECTOR), emit


# numba types an object by this attribute, if it has one.
vars(to_pointer)["_numba_type_"] = create_intrinsic_type(_type_to_pointer)
vars(to_aligned_pointer)["_numba_type_"] = create_intrinsic_type(_type_to_aligned_pointer)
vars(split_memory)["_numba_type_"] = create_intrinsic_type(_type_split_memory)
vars(broadcast)["_numba_type_"] = create_intrinsic_type(_type_broadcast)
vars(select_max)["_numba_type_"] = create_intrinsic_type(_type_select_max)
vars(sum_lanes)["_numba_type_"] = create_intrinsic_type(_type_sum_lanes)
