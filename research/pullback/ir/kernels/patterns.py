"""Elementwise instructions and superinstructions, each defined by the expression it computes.

The one expression gives both the shape that fusion looks for and the kernel's code. A letter is
any vector, scalar or constant, so `add(mul(a, b), c)` is a + s*v, a + s*const and u*v + w alike.
`gather(a)` reads through an index array. An outer `sum` takes two more scalars and gives
sum * scale + addend, which chains the terms of a log density and lets blocks accumulate.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from pullback.ir.kernels.elementwise import ELEMENTWISE
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import DOUBLE, Value, Variable, first_lanes, loop, when, where

Expression = str | tuple[str, tuple["Expression", ...]]

_SUPERINSTRUCTIONS = {
    "mul_add": "add(mul(a, b), c)",
    "mul_sub": "sub(mul(a, b), c)",
    "sub_product": "sub(a, mul(b, c))",
    "mul3": "mul(mul(a, b), c)",
    "add3": "add(add(a, b), c)",
    "add_sub": "sub(add(a, b), c)",
    "sub_add": "add(sub(a, b), c)",
    "sub2": "sub(sub(a, b), c)",
    "add_mul": "mul(add(a, b), c)",
    "sub_mul": "mul(sub(a, b), c)",
    "mul3_add": "add(mul(mul(a, b), c), d)",
    "mul_add_mul": "add(mul(a, b), mul(c, d))",
    "mul_sub_mul": "sub(mul(a, b), mul(c, d))",
    "square_mul": "mul(square(a), b)",
    "div_add": "div(a, add(b, c))",
    "div_mul": "mul(div(a, b), c)",
    "div_add_mul": "mul(div(a, add(b, c)), d)",
    "sub_div": "div(sub(a, b), c)",
    "hypotenuse": "sqrt(add(mul(square(a), b), c))",
    "sub_log1p": "sub(a, log1p(b))",
    "decay_sub": "decay(sub(a, b))",
    "logaddexp_add": "add(logaddexp(a, b, c), d)",
    "logistic_mul_add": "add(mul(logistic(a, b), c), d)",
    "mul_add_mul_add": "add(add(mul(a, b), mul(c, d)), e)",
    "square_mul_add": "add(mul(square(a), b), c)",
    "gather_add": "add(gather(a), b)",
    "gather_mul": "mul(gather(a), b)",
    "gather_mul_add": "add(mul(gather(a), b), c)",
    "logistic_mul": "mul(logistic(a, b), c)",
    "logistic_sub": "sub(a, logistic(b, c))",
    "logistic_mul_sub": "sub(a, mul(logistic(b, c), d))",
    "fails_lt": "add(not_(lt(a, b)), c)",
    "fails_le": "add(not_(le(a, b)), c)",
    "dot": "sum(mul(a, b))",
    "dot3": "sum(mul(mul(a, b), c))",
    "sum_square": "sum(square(a))",
    "dot_square": "sum(mul(square(a), b))",
    "sum_square_sub": "sum(square(sub(a, b)))",
    "dot_square_sub": "sum(mul(square(sub(a, b)), c))",
    "sum_square_sub2": "sum(square(sub(sub(a, b), c)))",
    "sum_square_sub_add": "sum(square(sub(a, add(b, c))))",
    "sum_softplus": "sum(softplus(a, b))",
    "dot_softplus": "sum(mul(softplus(a, b), c))",
    "count_fails_lt": "sum(not_(lt(a, b)))",
    "count_fails_le": "sum(not_(le(a, b)))",
    "sum_log": "sum(log(a))",
    "count_not_finite": "sum(not_(is_finite(a)))",
}


def _parse(call: ast.expr) -> tuple[str, tuple[Expression, ...]]:
    """A trailing underscore lets an operation have the name of a Python keyword."""
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    args = (arg.id if isinstance(arg, ast.Name) else _parse(arg) for arg in call.args)
    return call.func.id.rstrip("_"), tuple(args)


def _walk(expression: Expression) -> Iterator[Expression]:
    yield expression
    if not isinstance(expression, str):
        for arg in expression[1]:
            yield from _walk(arg)


@dataclass(frozen=True)
class Pattern:
    """An instruction whose operands are the leaves of `expression`, from left to right."""

    name: str
    expression: tuple[str, tuple[Expression, ...]]

    @cached_property
    def operations(self) -> list[str]:
        return [part[0] for part in _walk(self.expression) if not isinstance(part, str)]

    @property
    def sums(self) -> bool:
        return self.expression[0] == "sum"

    @property
    def has_scalar_form(self) -> bool:
        return not self.sums and "gather" not in self.operations

    def scalar_kernel(self, operands: Operands) -> None:
        leaves = (operands.doubles(position)[0] for position in range(1, 7))
        operands.doubles(0)[0] = _compute(self.expression, leaves)

    def vector_kernel(self, operands: Operands) -> None:
        body = self.expression[1][0] if self.sums else self.expression
        readers: list[Callable[[Value], Value]] = []
        position, gathering = 1, False
        for part in _walk(body):
            if isinstance(part, str):
                readers.append((operands.gathered if gathering else operands.stream)(position))
                position += 1 + gathering
            gathering = not isinstance(part, str) and part[0] == "gather"

        def at(offset: Value) -> Value:
            return _compute(body, (read(offset) for read in readers))

        result, length = operands.doubles(0), operands.length
        if self.sums:
            _finish_sum(operands, add_up(at, length), position)
        else:
            with loop(0, length, WIDTH) as offset:
                result[offset] = at(offset)


def _compute(expression: Expression, leaves: Iterator[Value]) -> Value:
    if isinstance(expression, str) or expression[0] == "gather":
        return next(leaves)
    operation, args = expression
    return ELEMENTWISE[operation](*[_compute(arg, leaves) for arg in args])


def _finish_sum(operands: Operands, total: Value, position: int) -> None:
    scale, addend = (operands.doubles(position + i)[0] for i in range(2))
    operands.doubles(0)[0] = total * scale + addend


def add_up(at: Callable[[Value], Value], length: Value) -> Value:
    """The sum of the first `length` numbers that `at` gives, a vector at a time."""
    zero = length.constant(0.0, DOUBLE).splat()
    even, odd = Variable(zero), Variable(zero)
    whole = length & -WIDTH
    with loop(0, whole, WIDTH) as offset:
        newest = even.get() + at(offset)  # two sums take turns, so that additions overlap
        even.set(odd.get())
        odd.set(newest)
    with when(whole < length):
        even.add(where(first_lanes(length - whole), at(whole), 0.0))
    return (even.get() + odd.get()).total()


def sum_softplus(operands: Operands) -> None:
    """The pattern of this name with one logarithm for many rows: sum log(1 + d) = log prod(1 + d).

    The product is kept less 1, so tiny terms survive. As d <= 1, a stretch cannot overflow it.
    """
    x, decayed, length = operands.stream(1), operands.stream(2), operands.length
    zero, stretch = length.constant(0.0, DOUBLE).splat(), 512 * WIDTH
    total = Variable(zero)
    with loop(0, length, stretch) as start:
        even, odd = Variable(zero), Variable(zero)
        with loop(start, where(start + stretch < length, start + stretch, length), WIDTH) as offset:
            inside, ramp = first_lanes(length - offset), x(offset)
            total.add(where(inside & ~(ramp < 0.0), ramp, 0.0))
            d = where(inside, decayed(offset), 0.0)
            newest = even.get() * (d + 1.0) + d
            even.set(odd.get())
            odd.set(newest)
        total.add(ELEMENTWISE["log1p"](even.get() * (odd.get() + 1.0) + odd.get()))
    _finish_sum(operands, total.get().total(), 3)


def _single(name: str) -> str:
    arity = len(inspect.signature(ELEMENTWISE[name]).parameters)
    return f"{name}_({', '.join('abcd'[:arity])})"


def _patterns(expressions: dict[str, str]) -> list[Pattern]:
    return [
        Pattern(name, _parse(ast.parse(text, mode="eval").body))
        for name, text in expressions.items()
    ]


PLAIN = _patterns({name: _single(name) for name in ELEMENTWISE} | {"sum": "sum(a)"})
FUSED = _patterns(_SUPERINSTRUCTIONS)
