"""The compiled loops. Each file is a whole call graph, because Numba's cache misses edits to an imported kernel.

Signatures are explicit, so importing a file compiles it and nothing compiles while ticks are arriving.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(*argument_types: Any) -> Callable[[Function], Function]:
    """Compiles a function that Python calls. It releases the GIL, and must check its own bounds."""
    compile_for = njit(argument_types, cache=True, nogil=True, error_model="numpy", _nrt=False)
    return cast(Callable[[Function], Function], compile_for)


def helper(function: Function) -> Function:
    """Marks a function that only kernels call. Like them it allocates nothing, so it needs no reference counts."""
    options = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, njit(_nrt=False, **options)(function))
