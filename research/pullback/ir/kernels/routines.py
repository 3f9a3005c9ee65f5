"""The kernels that call out: to BLAS and LAPACK, and back to JAX.

One kernel serves all of BLAS and LAPACK, as Fortran takes only addresses. Its operands are the
result, a script, scratch space and the inputs: the `Base`s. A script is 64-bit words: a `Script`,
then for each call the routine's address and `MOST_ARGUMENTS` pairs of a base and an offset in
cells, then the scalars that those point to. It runs once for each of `length` members.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from llvmlite import ir

from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import (
    DOUBLE,
    INDEX,
    WORD,
    Pointer,
    Value,
    call,
    loop,
    on_stack,
    repeat,
    when,
)

MOST_ARGUMENTS = 14
CALL_WORDS = 1 + 2 * MOST_ARGUMENTS
FROM_PIVOTS = 0  # in place of an address, it calls `_from_pivots`


class Base(IntEnum):
    RESULT = 0
    SCRIPT = 1
    SCRATCH = 2  # its first cell is a status: if a script leaves it set, the result is NaN
    FIRST = 3
    SECOND = 4


class Script(IntEnum):
    CALLS = 0
    GET_THREADS = 1  # the library's two functions, or 0
    SET_THREADS = 2
    SHARED = 3  # the address of the process's `Shared`
    STRIDES = 4  # for each base, the cells from one member to the next
    END = STRIDES + len(Base)


class Shared(IntEnum):
    LOCK = 0
    USERS = 1
    THREADS = 2  # what the first user found


def routines(operands: Operands) -> None:
    script = Pointer(operands.integer(Base.SCRIPT), WORD)
    bases = Pointer(on_stack(operands.length, WORD, len(Base)), WORD)
    status = Pointer(operands.integer(Base.SCRATCH), WORD)
    with _one_thread(script), loop(0, operands.length) as member:
        for base in Base:
            bases[base] = operands.integer(base) + member * script[Script.STRIDES + base] * 8
        status[0] = member.constant(0)
        with loop(0, script[Script.CALLS]) as number:
            words = script + (number * CALL_WORDS + Script.END)
            args = [bases[words[i]] + words[i + 1] * 8 for i in range(1, CALL_WORDS, 2)]
            with when(words[0].equals(FROM_PIVOTS)):
                _from_pivots(Pointer(args[0], WORD)[0], Pointer(args[1], INDEX), Pointer(args[2]))
            with when(~words[0].equals(FROM_PIVOTS)):
                call(words[0], ir.VoidType(), *args)  # in C, spare arguments do no harm
        with when(~status[0].equals(0)), loop(0, script[Script.STRIDES + Base.RESULT]) as i:
            Pointer(bases[Base.RESULT])[i] = i.constant(float("nan"), DOUBLE)


def _from_pivots(n: Value, pivots: Pointer, out: Pointer) -> None:
    """LAPACK's pivots as doubles that count from 0, and then the order of rows that they give."""
    order = out + n
    with loop(0, n) as i:
        for target, number in (out, pivots[i] - 1), (order, i):
            target[i] = number.to_double()
    with loop(0, n) as i:
        j = pivots[i] - 1
        order[i], order[j] = order[j], order[i]


@contextmanager
def _one_thread(script: Pointer) -> Iterator[None]:
    """The library's thread count is the process's, so the last user to leave puts it back.

    More threads would compete with the other chains, and would change the rounding.
    """
    shared, setter = Pointer(script[Script.SHARED], WORD), script[Script.SET_THREADS]
    with when(~setter.equals(0)):
        with _locked(shared):
            with when(shared[Shared.USERS].equals(0)):
                found = call(script[Script.GET_THREADS], INDEX).raw
                shared[Shared.THREADS] = setter.new(setter.builder.sext(found, WORD))
            shared[Shared.USERS] += 1
        call(setter, ir.VoidType(), setter.constant(1))
    yield
    with when(~setter.equals(0)), _locked(shared):
        shared[Shared.USERS] -= 1
        with when(shared[Shared.USERS].equals(0)):
            call(setter, ir.VoidType(), shared[Shared.THREADS])


@contextmanager
def _locked(shared: Pointer) -> Iterator[None]:
    lock = (shared + Shared.LOCK).address

    def exchange(held: int, ordering: str) -> Value:
        return lock.new(lock.builder.atomic_rmw("xchg", lock.raw, WORD(held), ordering))

    with repeat(lambda: exchange(1, "acquire").equals(1), lock.new(WORD(0))):
        pass
    yield
    exchange(0, "release")


def callback(operands: Operands) -> None:
    """Calls the `callbacks.Callback` that is operand 2 on the result and operand 1."""
    result, operand, address = map(operands.integer, range(3))
    call(address, ir.VoidType(), result, operand)
