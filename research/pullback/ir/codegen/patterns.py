"""Elementwise instructions and superinstructions, each defined by the expression it computes.

The one expression gives both the shape that fusion looks for and the kernel's code. A letter is
any vector, scalar or constant, so `add(mul(a, b), c)` is a + s*v, a + s*const and u*v + w alike.
`gather(a)` reads through an index array. An outer `sum` takes two more scalars and gives
sum * scale + addend, which chains the terms of a log density and lets blocks accumulate.
"""

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.running_sums import SoftplusSum, add_up
from pullback.ir.kernels.values import DOUBLE, Value, Variable, first_lanes, loop, where
from pullback.ir.operations.functions import OPERATIONS

T = TypeVar("T")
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
    "exp_neg_abs_sub": "exp_neg_abs(sub(a, b))",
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
    def gathers(self) -> int:
        return self.operations.count("gather")

    @property
    def has_scalar_form(self) -> bool:
        return not self.sums and not self.gathers

    def leaves(self, operands: Iterable[T]) -> list[tuple[T, T | None]]:
        """The operand of each letter, and with it the table of indices if it is gathered."""
        remaining, parts = iter(operands), list(_walk(self.expression))
        return [
            (next(remaining), next(remaining) if before[0] == "gather" else None)
            for before, part in itertools.pairwise(parts)
            if isinstance(part, str)
        ]

    def compute(self, leaves: Iterable[Value]) -> Value:
        """Some rows of the result, or of what is summed."""
        return _compute(self.expression[1][0] if self.sums else self.expression, iter(leaves))

    def scalar_kernel(self, operands: Operands) -> None:
        leaves = (operands.doubles(position)[0] for position in range(1, 7))
        operands.doubles(0)[0] = self.compute(leaves)

    def vector_kernel(self, operands: Operands) -> None:
        leaves = self.leaves(itertools.count(1))
        readers = [(operands.gathered if table else operands.stream)(at) for at, table in leaves]

        def at(offset: Value) -> Value:
            return self.compute(read(offset) for read in readers)

        result, length = operands.doubles(0), operands.length
        if self.sums:
            _finish_sum(operands, add_up(at, length), 1 + len(leaves) + self.gathers)
        else:
            with loop(0, length, WIDTH) as offset:
                result[offset] = at(offset)


def _compute(expression: Expression, leaves: Iterator[Value]) -> Value:
    if isinstance(expression, str) or expression[0] == "gather":
        return next(leaves)
    operation, args = expression
    return OPERATIONS[operation].code(*[_compute(arg, leaves) for arg in args])


def _finish_sum(operands: Operands, total: Value, position: int) -> None:
    scale, addend = (operands.doubles(position + i)[0] for i in range(2))
    operands.doubles(0)[0] = total * scale + addend


def sum_softplus(operands: Operands) -> None:
    """The pattern of this name, by way of `SoftplusSum`."""
    x, exp_neg_abs, length = operands.stream(1), operands.stream(2), operands.length
    total, stretch = Variable(length.constant(0.0, DOUBLE).splat()), SoftplusSum.MOST_ROWS
    with loop(0, length, stretch) as start:
        part = SoftplusSum(length)
        with loop(start, where(start + stretch < length, start + stretch, length), WIDTH) as offset:
            part.add(x(offset), exp_neg_abs(offset), first_lanes(length - offset))
        total.add(part.lanes())
    _finish_sum(operands, total.get().total(), 3)


def _single(name: str) -> str:
    arity = len(OPERATIONS[name].pullbacks)
    return f"{name}_({', '.join('abcdef'[:arity])})"


def _patterns(expressions: dict[str, str]) -> list[Pattern]:
    return [
        Pattern(name, _parse(ast.parse(text, mode="eval").body))
        for name, text in expressions.items()
    ]


PLAIN = _patterns({name: _single(name) for name in OPERATIONS} | {"sum": "sum(a)"})
FUSED = _patterns(_SUPERINSTRUCTIONS)
