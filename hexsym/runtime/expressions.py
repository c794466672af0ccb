"""Element-wise expressions, evaluated by numexpr when spare cores exist and by NumPy otherwise.

numexpr is slower than NumPy on one thread, and on small arrays its threads cost more than they
save. It gains most on expressions with ``exp`` or ``where``. On plain arithmetic NumPy matches
two numexpr threads until the temporaries exceed the cache.
"""

import functools
import importlib
import re
import threading
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hexsym.runtime.threads import get_thread_limit

MIN_PARALLEL_SIZE = 1 << 19
"""Element count from which a second thread is faster. Two extra threads need half as many."""
_ARITHMETIC_SIZE_FACTOR = 3
"""Factor on ``MIN_PARALLEL_SIZE`` for an expression that calls no function."""

_FUNCTION_NAMES = "abs arctan2 cos exp floor imag log log1p maximum minimum real sin sqrt where"
_NAMESPACE = {"__builtins__": {}, **{name: getattr(np, name) for name in _FUNCTION_NAMES.split()}}
_pool_lock = threading.Lock()


def evaluate_expression(
    expression: str, dtype: DTypeLike | None = None, /, **operands: Any
) -> NDArray[Any]:
    """Evaluate ``expression`` over arrays and scalars, and cast the result to ``dtype`` if given.

    Broadcasting and type promotion follow NumPy. The thread count is the job's limit or, outside a
    job, numexpr's own setting.

    ``expression`` is source code: never build it from user input. With float32 arrays, pass
    constants as NumPy scalars: numexpr, unlike NumPy, promotes a Python float to float64.

    >>> evaluate_expression("a * b + 1", a=np.arange(3), b=2).tolist()
    [1, 3, 5]
    """
    broadcast = np.broadcast(*operands.values())
    calls_function = re.search(r"\w\(", expression)
    min_size = MIN_PARALLEL_SIZE * (1 if calls_function else _ARITHMETIC_SIZE_FACTOR)
    thread_count = get_thread_limit()
    if thread_count is None:  # Import numexpr only if even two threads would be faster.
        thread_count = _import_numexpr().get_num_threads() if broadcast.size >= min_size else 1
    if broadcast.size * (thread_count - 1) < min_size:
        return _evaluate_with_numpy(expression, operands, dtype)

    # numexpr widens small integers and complex64, so NumPy determines the result's dtype.
    first_elements = {
        name: value.flat[:1] if isinstance(value, np.ndarray) else value
        for name, value in operands.items()
    }
    result_dtype = _evaluate_with_numpy(expression, first_elements, dtype).dtype
    result = np.empty(broadcast.shape, result_dtype)
    numexpr = _import_numexpr()
    # numexpr has one pool per process. Restoring its size leaves no extra thread at a fork.
    with _pool_lock:
        previous_thread_count = numexpr.get_num_threads()
        numexpr.set_num_threads(min(thread_count, numexpr.MAX_THREADS))
        try:
            numexpr.evaluate(expression, operands, {}, out=result, casting="unsafe")
        finally:
            numexpr.set_num_threads(previous_thread_count)
    return result


def _import_numexpr() -> ModuleType:
    return importlib.import_module("numexpr")


def _evaluate_with_numpy(
    expression: str, operands: dict[str, Any], dtype: DTypeLike | None
) -> NDArray[Any]:
    with np.errstate(under="ignore"):  # As in numexpr, regardless of the caller's setting.
        return np.asarray(eval(_compile_expression(expression), _NAMESPACE, operands), dtype)


@functools.cache
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<expression>", "eval")
