"""The compiled loops. Each file is a whole call graph, because Numba's cache misses edits to an imported kernel.

Signatures are explicit, so importing a file compiles it and nothing compiles while ticks are arriving. The cache
also misses edits to this file: after one, delete `__pycache__`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(*argument_types: Any) -> Callable[[Function], Function]:
    """Compiles a function that Python calls. It releases the GIL, and must check its own bounds."""
    compile_for = njit(argument_types, cache=True, nogil=True, error_model="numpy", _nrt=False)
    return cast(Callable[[Function], Function], compile_for)


def helper(function: Function) -> Function:
    """Marks a function that only kernels call. Like them it allocates nothing, so it needs no reference counts."""
    options = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, njit(_nrt=False, **options)(function))


def _prefetch(_context: Any, array: Any, index: Any) -> Any:
    """Asks the processor to start loading `array[index]`. An index out of bounds does no harm."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        item = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        first, size = (
            builder.bitcast(item, cgutils.voidptr_t),
            context.get_abi_sizeof(context.get_data_type(array.dtype)),
        )
        for offset in (*range(0, size, 64), size - 1) if size > 16 else (0,):  # a long record straddles cache lines
            address = builder.gep(first, [cgutils.int32_t(offset)])
            builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


def _sum_overflows(_context: Any, one: Any, other: Any) -> Any:
    """Reads the processor's own flag, for two 64-bit integers."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.extract_value(builder.sadd_with_overflow(*arguments), 1)

    return types.boolean(types.int64, types.int64), generate


prefetch, sum_overflows = intrinsic(_prefetch), intrinsic(_sum_overflows)
