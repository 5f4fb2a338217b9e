"""A SIMD vector type for numba kernels, with loads, stores, arithmetic and comparisons."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

#: numba's stub keeps an intrinsic's first parameter, the typing context, which callers omit.
define_intrinsic: Callable[[Callable], Any] = intrinsic
LANE_COUNT = 8  # Values in a SIMD vector. The kernels are unrolled for this count.


class VectorType(types.Type):
    """numba's type of `LANE_COUNT` values of `dtype`, which LLVM keeps in SIMD registers.

    numba vectorizes only long innermost loops. The kernels instead solve one problem per lane.
    """

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, LANE_COUNT))


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    if array_type.layout != "C":
        raise TypeError(f"A vector needs a C-contiguous array, not {array_type}.")
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(VectorType(array_type.dtype))
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [index], source_etype=vector)


@define_intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load vector `index` of a C-contiguous `array`, as if its shape were (-1, `LANE_COUNT`)."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, array, *arguments)
        return builder.load(pointer, align=4, typ=context.get_value_type(signature.return_type))

    return VectorType(array.dtype)(array, types.intp), generate_code


@define_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` where `load_vector(array, index)` reads."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_vector_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], pointer, align=4)

    return types.void(array, types.intp, VectorType(array.dtype)), generate_code


@define_intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Copy the scalar `value` to every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(None)
        for lane in range(LANE_COUNT):
            vector = builder.insert_element(vector, arguments[0], ir.IntType(32)(lane))
        return vector

    return VectorType(value)(value), generate_code


@define_intrinsic
def select(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Compute `np.where(mask, if_true, if_false)` for vectors."""
    return if_true(mask, if_true, if_true), lambda _, builder, __, values: builder.select(*values)


@define_intrinsic
def is_any(_: Any, mask: Any) -> Any:
    """Test whether any lane of `mask` is true."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate_code


def _register_operator(function: Callable, instruction: str) -> None:
    """Define `function` on two vectors of one type, by an LLVM instruction or a comparison."""
    is_comparison = not instruction.isalpha()

    def infer_type(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and left == right:
            return VectorType(types.boolean) if is_comparison else left
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if is_comparison:
            return builder.fcmp_ordered(instruction, *arguments)
        return getattr(builder, instruction)(*arguments)

    type_callable(function)(lambda context: infer_type)
    lower_builtin(function, VectorType, VectorType)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
_register_operator(operator.lt, "<")
_register_operator(operator.le, "<=")
