"""Huge pages for a custom call's large results.

XLA maps a large step's scratch memory afresh each time it runs, and faulting that in 4 KiB at a
time takes a fifth of ResNet-18's step. NumPy gives the same hint for its own large arrays.
"""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pullback.native.call_frame import result, result_size
from pullback.native.vector import at, internal, intrinsic

_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14
_FEWEST_NUMBERS = 1 << 19


@intrinsic
def _advise(_: Any, start: Any, end: Any) -> Any:
    """Of the huge pages that these addresses touch. A refusal changes nothing."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        if sys.platform == "linux":
            word = cgutils.intp_t
            first, last = (builder.ptrtoint(pointer, word) for pointer in arguments)
            first = builder.and_(first, word(-_HUGE_PAGE))
            last = builder.and_(builder.add(last, word(_HUGE_PAGE - 1)), word(-_HUGE_PAGE))
            kind = ir.FunctionType(cgutils.int32_t, [word, word, cgutils.int32_t])
            madvise = cgutils.get_or_insert_function(builder.module, kind, "madvise")
            builder.call(
                madvise, [first, builder.sub(last, first), cgutils.int32_t(_MADV_HUGEPAGE)]
            )

    return types.void(start, end), emit


@internal
def prefer_huge_pages(frame: Any, results: int) -> None:
    """For the first `results` results, before they are written."""
    for index in range(results):
        if result_size(frame, index) >= _FEWEST_NUMBERS:
            _advise(result(frame, index), at(result(frame, index), result_size(frame, index)))
