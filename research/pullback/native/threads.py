"""Runs a kernel on several threads from inside a custom call, which XLA gives only one."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pullback.native.vector import intrinsic

_WORD, _POINTER = ir.IntType(64), cgutils.voidptr_t
_FRAME, _INDEX, _THREAD, _STARTED = range(4)  # the words of a thread's record


def in_parallel(work: Any) -> Any:
    """`run(frame, count)`, which calls `work(frame, i)` for each i below `count`, all at once.

    The caller takes the first share, and any whose thread cannot be started. Threads last for one
    call, so the work should take well over the tens of microseconds that one costs.
    """

    @intrinsic
    def run(_: Any, frame: Any, count: Any) -> Any:
        work.compile((frame, types.intp))
        compiled = work.overloads[frame, types.intp]

        def emit(context: Any, builder: Any, __: Any, arguments: Any) -> None:
            context.add_linking_libs([compiled.library])
            entry = _entry(context, builder.module, compiled)
            records = builder.alloca(ir.ArrayType(_WORD, 4), size=arguments[1])
            create = _declared(builder, "pthread_create", _WORD.as_pointer(), _POINTER, entry.type)
            join = _declared(builder, "pthread_join", _WORD)

            def word(index: Any, place: int) -> Any:
                return builder.gep(records, [index, cgutils.int32_t(place)])

            def record(index: Any) -> Any:
                return builder.bitcast(word(index, _FRAME), _POINTER)

            with cgutils.for_range(builder, arguments[1]) as loop:
                i = loop.index
                builder.store(builder.ptrtoint(arguments[0], _WORD), word(i, _FRAME))
                builder.store(i, word(i, _INDEX))
                builder.store(_WORD(0), word(i, _STARTED))
                with builder.if_then(cgutils.is_not_null(builder, i)):
                    error = builder.call(
                        create, [word(i, _THREAD), _POINTER(None), entry, record(i)]
                    )
                    started = builder.zext(cgutils.is_null(builder, error), _WORD)
                    builder.store(started, word(i, _STARTED))
            with cgutils.for_range(builder, arguments[1]) as loop:
                started = cgutils.is_not_null(builder, builder.load(word(loop.index, _STARTED)))
                with builder.if_else(started) as (elsewhere, here):
                    with elsewhere:
                        builder.call(
                            join, [builder.load(word(loop.index, _THREAD)), _POINTER(None)]
                        )
                    with here:
                        builder.call(entry, [record(loop.index)])

        return types.void(frame, types.intp), emit

    return run


def _entry(context: Any, module: Any, compiled: Any) -> Any:
    """A C function of a thread's record."""
    kind = ir.FunctionType(_POINTER, [_POINTER])
    function = ir.Function(module, kind, module.get_unique_name("thread_entry"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    words = builder.bitcast(function.args[0], _WORD.as_pointer())
    address, index = (builder.load(builder.gep(words, [_WORD(at)])) for at in (_FRAME, _INDEX))
    frame = builder.inttoptr(address, context.get_value_type(compiled.signature.args[0]))
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, [frame, index])
    builder.ret(_POINTER(None))
    return function


def _declared(builder: Any, name: str, *leading: Any) -> Any:
    """Both functions end with a pointer, and return an error number."""
    kind = ir.FunctionType(cgutils.int32_t, [*leading, _POINTER])
    return cgutils.get_or_insert_function(builder.module, kind, name)
