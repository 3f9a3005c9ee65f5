"""Threads that help one executable with its shards. It never waits for one to turn up."""

import ctypes
import threading
import weakref
from enum import IntEnum
from typing import Any

from llvmlite import ir

from pullback.ir.kernels.values import WORD, Pointer, Value, Variable, call, define, repeat, when

HELP = "help"
_PATIENCE = 2_000_000  # looks for work before a helper goes to sleep: about a millisecond
_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.02


class Board(IntEnum):
    """The words of the context that the threads share, on a cache line apart from the others."""

    FUNCTION = 8
    UNCLAIMED = 9
    FINISHED = 10


def share_out(context: Value, function: Any, shards: int) -> None:
    """Writes code that has `function(context, shard)` run on every shard, here or by helpers."""
    builder, board = context.builder, Pointer(context, WORD)
    board[Board.FUNCTION] = context.new(builder.ptrtoint(function, WORD))
    _publish(board + Board.FINISHED, 0)
    _publish(board + Board.UNCLAIMED, shards)
    with repeat(lambda: _read(board + Board.FINISHED) < shards, context):
        _work_if_any(context)


def write_helper(module: Any) -> None:
    """`int help(context)` works until it finds nothing for a while. It counts what it found."""
    (context,) = define(module, HELP, WORD, 1)
    idle, found = Variable(context.constant(0)), Variable(context.constant(0))
    with repeat(lambda: idle.get() < _PATIENCE, context):
        idle.add(1)
        with when(_work_if_any(context)):
            idle.set(context.constant(0))
            found.add(1)
    context.builder.ret(found.get().raw)


def _work_if_any(context: Value) -> Value:
    builder, board = context.builder, Pointer(context, WORD)
    left = _read(board + Board.UNCLAIMED)
    with when(left > 0):
        counter, number = (board + Board.UNCLAIMED).address.raw, (left - 1).raw
        claim = builder.cmpxchg(counter, left.raw, number, "acq_rel", "acquire")
        with when(context.new(builder.extract_value(claim, 1))):
            call(board[Board.FUNCTION], ir.VoidType(), context, context.new(number))
            builder.atomic_rmw("add", (board + Board.FINISHED).address.raw, WORD(1), "release")
    return left > 0


def _read(word: Pointer) -> Value:
    return word.address.new(word.address.builder.load_atomic(word.address.raw, "acquire", 8))


def _publish(word: Pointer, number: int) -> None:
    word.address.builder.store_atomic(WORD(number), word.address.raw, "release", 8)


def start_helpers(owner: object, count: int, address: int, context: int, keep: object) -> None:
    """They end with `owner`. `keep` holds the code and the context that they use until then."""
    stop = threading.Event()
    weakref.finalize(owner, stop.set)
    work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)  # which releases the GIL

    def helper(_: object) -> None:
        nap = 0.0
        while not stop.wait(nap):
            nap = 0.0 if work(context) else min(max(2 * nap, _SHORTEST_NAP), _LONGEST_NAP)

    for _ in range(count):
        threading.Thread(target=helper, args=(keep,), name="pullback-shard", daemon=True).start()
