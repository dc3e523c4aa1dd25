"""The processor's prefetch instruction as a numba intrinsic. Unlike a load, it does not stall execution."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_POINTER = ir.IntType(8).as_pointer()
_FLAG = ir.IntType(32)
_PREFETCH_FLAGS = [_FLAG(0), _FLAG(3), _FLAG(1)]  # read access, maximum locality, data cache


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Define `prefetch(array, index)` for a flat index into a contiguous array. Any index is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(data, [context.cast(builder, arguments[1], index, types.intp)])
        function_type = ir.FunctionType(ir.VoidType(), [_POINTER, _FLAG, _FLAG, _FLAG])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_POINTER], function_type)
        builder.call(function, [builder.bitcast(address, _POINTER), *_PREFETCH_FLAGS])

    return types.void(array, index), generate_code


prefetch: Any = intrinsic(_prefetch)
