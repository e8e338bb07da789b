"""Fixed-length SIMD vectors and raw pointers for numba.

LLVM's own vectoriser leaves short channel loops scalar, or keeps their accumulators in memory. A `Vector` stays in
registers, and LLVM splits it to fit whichever instruction set the machine has. The functions here can be called from
compiled code only. Memory typed as uint16 holds bfloat16, which numba has no type for.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

# What numba expects of an intrinsic: its signature, and a function that emits its instructions.
Definition = tuple[Any, Callable[..., Any]]
# numba's annotations do not know that it supplies an intrinsic's first argument itself.
intrinsic: Any = extending.intrinsic


class Vector(types.Type):
    """The numba type of `length` floats that are held and operated on together."""

    def __init__(self, element: Any, length: int) -> None:
        self.element, self.length = element, length
        super().__init__(f"Vector({element}, {length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.length))


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Definition:
    """The integer `address` as a pointer to numbers of type `element`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(address, element), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, element: Any, length: Any) -> Definition:
    """A pointer to room for `length` numbers, which LLVM knows to overlap nothing else. `length` must be a constant."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(element.instance_type), length.literal_value)

    return types.CPointer(element.instance_type)(element, length), emit


@intrinsic(prefer_literal=True)
def zeros(typing: Any, element: Any, length: Any) -> Definition:
    """A vector of `length` zeros; `length` must be a compile-time constant."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return Vector(element.instance_type, length.literal_value)(element, length), emit


@intrinsic(prefer_literal=True)
def load(typing: Any, matrix: Any, row: Any, length: Any) -> Definition:
    """One row of a matrix whose rows hold `length` numbers; `length` must be a compile-time constant."""
    bfloat16, count = matrix.dtype == types.uint16, length.literal_value

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = builder.load(_row_address(builder, arguments[0], arguments[1], count), align=1)
        if not bfloat16:
            return loaded
        words = ir.VectorType(ir.IntType(32), count)
        widened = builder.shl(builder.zext(loaded, words), words([16] * count))
        return builder.bitcast(widened, context.get_value_type(signature.return_type))

    return Vector(types.float32 if bfloat16 else matrix.dtype, count)(matrix, types.int64, length), emit


@intrinsic
def store(typing: Any, matrix: Any, row: Any, vector: Any) -> Definition:
    """Overwrite one row of a matrix whose rows are as long as `vector`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored = _round_to_bfloat16(builder, arguments[2]) if matrix.dtype == types.uint16 else arguments[2]
        builder.store(stored, _row_address(builder, arguments[0], arguments[1], vector.length), align=1)

    return types.void(matrix, types.int64, vector), emit


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, vector: Any) -> Definition:
    """total + scale * vector."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        undefined = arguments[2].type(ir.Undefined)
        first = builder.insert_element(undefined, arguments[1], ir.IntType(32)(0))
        scales = builder.shuffle_vector(first, undefined, ir.VectorType(ir.IntType(32), vector.length)(None))
        product = builder.fmul(scales, arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return vector(total, vector.element, vector), emit


@intrinsic
def dot(typing: Any, left: Any, right: Any) -> Definition:
    """The dot product of two vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        products = builder.fmul(*arguments, flags=["contract"])
        scalar = products.type.element
        name = f"llvm.vector.reduce.fadd.v{left.length}f{left.element.bitwidth}"
        reduce = cgutils.get_or_insert_function(builder.module, ir.FunctionType(scalar, [scalar, products.type]), name)
        # Without "reassoc" the elements are added one by one instead of as a tree.
        return builder.call(reduce, [scalar(-0.0), products], fastmath=["reassoc", "contract"])

    return left.element(left, right), emit


def _row_address(builder: Any, matrix: Any, row: Any, length: int) -> Any:
    first = builder.gep(matrix, [builder.mul(row, row.type(length))])
    return builder.bitcast(first, ir.VectorType(matrix.type.pointee, length).as_pointer())


def _round_to_bfloat16(builder: Any, floats: Any) -> Any:
    """Round to nearest, ties to even, as torch does."""
    length = floats.type.count
    words = ir.VectorType(ir.IntType(32), length)
    bits, sixteen = builder.bitcast(floats, words), words([16] * length)
    odd = builder.and_(builder.lshr(bits, sixteen), words([1] * length))
    rounded = builder.lshr(builder.add(builder.add(bits, words([0x7FFF] * length)), odd), sixteen)
    # Rounding could carry a NaN's payload into the exponent and make a number of it.
    rounded = builder.select(builder.fcmp_unordered("uno", floats, floats), words([0x7FC0] * length), rounded)
    return builder.trunc(rounded, ir.VectorType(ir.IntType(16), length))
