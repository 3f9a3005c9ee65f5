"""`pb.find_nan`."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pullback.errors import InputError
from pullback.jaxprs import causes, source
from pullback.jaxprs.interpreter import RULES, is_real, with_some
from pullback.jaxprs.layers import layer_scopes
from pullback.jaxprs.modules import settings_in
from pullback.jaxprs.nan_report import NanReport
from pullback.jaxprs.tape import (
    Derivative,
    Element,
    Tape,
    Value,
    element,
    is_zero,
    marked,
    not_finite,
    trail,
)

# These only pass a number on, so a report names the operation that they pass it to.
_MOVES = (
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"),
    *("slice", "dynamic_slice", "gather", "concatenate", "split", "pad", "device_put"),
    *("shard_map", "pvary", "stop_gradient"),
)
_ONLY_COMPILED = (
    "It appears only in the compiled program, whose fused operations round differently, so some "
    "number is at the very edge of a domain or of its type's range."
)


def find_nan(fn: Callable[..., Any], *args: Any, argnums: int | Sequence[int] = 0) -> NanReport:
    """Find the operation whose NaN or infinity reaches the value or the gradient of `fn(*args)`.

    Those that are masked away are ignored. The function runs in its own precision.

    Args:
        fn: Any function that `jax.jit` can trace. The gradient is that of its first result if this
            is a scalar, as in `(loss, metrics)`, and else that of the sum of all its results. Of a
            dict, it is that of the entry "loss", or else of the sum.
        *args: Its arguments, each any pytree.
        argnums: Which arguments to differentiate, as in `jax.grad`. With `()`, only the value is
            searched.

    Returns:
        A report, with `found`, and with the `operation`, `file`, `line`, `scope`, `phase`,
        `iteration`, `index`, `inputs`, `cause` and `advice`.

    Examples:
        >>> print(pb.find_nan(lambda w: jnp.linalg.norm(w), jnp.zeros(3)))
    """
    if not callable(fn):
        raise InputError(
            f"find_nan takes a function and its arguments, not a {type(fn).__name__}. For a "
            "network, write find_nan(problem.loss, params, batch, key)."
        )
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    chosen = [each + len(args) if each < 0 else each for each in chosen]
    if args and not set(chosen) <= set(range(len(args))):
        raise InputError(f"argnums is {argnums}, but there are {len(args)} arguments")
    paths, structure = jax.tree.flatten_with_path(args)
    leaves, titles = [leaf for _, leaf in paths], parameter_names(fn, len(args))
    varies = [path[0].idx in chosen for path, _ in paths]
    # Whole numbers, and Python's numbers beside the parameters, stay what they are.
    free = [vary and not fixed for vary, fixed in zip(varies, settings_in(args), strict=True)]
    traced = [i for i, x in enumerate(leaves) if _is_inexact(x) or (type(x) is float and free[i])]
    names = [titles[paths[i][0][0].idx] + jax.tree_util.keystr(paths[i][0][1:]) for i in traced]

    results: list[str] = []

    def function(*given: Any) -> list[Any]:
        found = _with_loss_first(fn(*jax.tree.unflatten(structure, given)))
        results[:] = found
        return [*found.values()]

    arrays = [jnp.asarray(leaves[i]) for i in traced]
    try:
        with layer_scopes():
            closed = jax.make_jaxpr(with_some(function, leaves, traced))(*arrays)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(f"find_nan needs a function that jax.jit can trace: {error}") from error
    if not closed.out_avals:
        raise InputError("the function returns no floating-point number")
    inputs = [Value(array, name=name) for array, name in zip(arrays, names, strict=True)]
    return search(closed, inputs, [k for k, i in enumerate(traced) if varies[i]], results)


def search(
    closed: Any, inputs: Sequence[Value], varying: Sequence[int], results: Sequence[str] = ("",)
) -> NanReport:
    """In the loss, its gradient by the inputs at `varying`, and then the other `results`."""
    derivative, titles = Derivative(), [f"the value{path}" for path in results]
    summary, note = "only the value was searched, and it is finite", ""

    def first(start: int) -> tuple[int, NanReport | None]:
        for k, result in [*enumerate(Tape().run(closed, *inputs))][start:]:
            if (bad := marked(result.array, not_finite)).size:
                entry = element(result, bad[0])
                report = _report(trail(entry, not_finite), derivative)
                report.reaches = f"{titles[k]}{_subscript(entry)} is {entry.number}"
                report.phase = "backward" if start else report.phase
                return k, report
        return start, None

    with jax.debug_nans(False), jax.debug_infs(False):
        k, report = first(0)
        if report and (not k or closed.out_avals[0].shape):
            return report
        try:
            gradient = derivative.of(closed, _loss, varying) if varying else None
        except (TypeError, ValueError, NotImplementedError) as error:
            gradient, note = None, f"JAX cannot differentiate the function: {error}"
        if gradient:
            slopes = [f"the gradient of {inputs[i].name}" for i in varying]
            titles += ["the forward-mode derivative"] if derivative.forward else slopes
            closed, summary = gradient, "the value and the gradient are finite"
            report = first(len(results))[1] or report
        if report:
            return report
        compiled = jax.jit(jaxpr_as_fun(closed))(*(each.array for each in inputs))
    for result, title in zip(compiled, titles, strict=True):
        if marked(result, not_finite).size:
            return NanReport(True, reaches=f"{title} is not finite", advice=_ONLY_COMPILED)
    return NanReport(False, summary=summary, advice=note)


def _with_loss_first(results: Any) -> dict[str, Any]:
    """The floating-point results by path. A dict has no first one, since JAX sorts its keys."""
    found = {
        path: each
        for path, each in jax.tree.leaves_with_path(results)
        if _is_inexact(each) or isinstance(each, float)
    }
    titled = {jax.tree_util.keystr(path): each for path, each in found.items()}
    if not any(isinstance(key, jax.tree_util.DictKey) for key in next(iter(found), ())):
        return titled
    named = [x for path, x in found.items() if path[-1] == jax.tree_util.DictKey("loss")]
    return {"": sum(jnp.sum(jnp.real(x)) for x in named[:1] or found.values()), **titled}


def _loss(results: list[Any]) -> Any:
    return sum(jnp.real(x).sum() for x in (results if np.ndim(results[0]) else results[:1]))


def _report(found: list[Element], derivative: Derivative) -> NanReport:
    """`found` leads from a result back to an operation, an input or a constant."""
    if not found:
        return NanReport(True, advice=_ONLY_COMPILED)
    end, steps = found[-1], [each for each in found if each.path]
    culprit, cause, entry = end, None, ""
    if not end.path:
        computed = [each for each in steps if each.path[-1].primitive.name not in _MOVES]
        culprit = (computed or steps or found)[-1]
        is_data = bool(end.value.name or end.at)
        nans = [each for each in steps if np.isnan(each.number)]
        reader = culprit.path[-1].primitive.name.replace("-", "_") if culprit.path else ""
        if reader in ("scatter_max", "scatter_min") and _fills(end, culprit):
            cause = causes.EMPTY_SEGMENT
        elif nans and np.isinf(end.number) and (end.number < 0 or not is_data):
            culprit, cause = nans[-1], causes.INFINITE_MASK
        elif is_data:
            cause = causes.DATA
        captured = f"a captured {jax.typeof(end.value.array).str_short()} at "
        entry = (end.value.name or captured) + _subscript(end) if is_data else "a constant"
        entry += f" is {end.number}"
    if not (step := culprit.value.step):
        return NanReport(True, summary=entry, index=end.at, cause="data" if cause else "")

    written = derivative.written(step.path)
    own, name = step.path[-1].primitive.name, written[-1].primitive.name
    in_rule = name in RULES and written is not step.path
    name = own if in_rule else name
    is_derivative = not in_rule and derivative.is_derived(step.path)
    inputs = tuple(each.number.item() for each in culprit.operands())
    if end.path:
        numbers = [each.real for each in inputs]
        cause = causes.cause_of(name, numbers, is_derivative)
        if is_derivative and numbers and causes.cause_of(own, numbers) is causes.OVERFLOW:
            cause = causes.OVERFLOW  # a gradient that explodes does so in any operation
    summary = f"{own}({_operands(culprit)}) is {culprit.number}"
    if entry:
        summary = f"{entry}, " + (
            f"and {own} reads it" if cause is causes.DATA else f"so {summary}"
        )
    if is_derivative:
        summary = f"the derivative of {name} is not finite, as {summary}"
    calls = [eqn for eqn in written if eqn.primitive.name in ("jit", *RULES)]
    within = source.name_of(calls[-1]).lstrip("_") if calls else ""
    if in_rule or (within and not source.users_line(written[written.index(calls[-1]) + 1 :])):
        summary = f"in {'the rule of ' * in_rule}{within}, {summary}"
    if (where := _unused_branch(steps, derivative)) and cause is not causes.DATA:
        summary += f", in the branch that the where at {where} does not take"
        cause = causes.UNUSED_BRANCH
    line = (in_rule and source.users_line(step.path[-1:])) or source.line_of(written)
    return NanReport(
        True,
        summary=summary,
        operation=name,
        file=line.file,
        line=line.number,
        scope=source.named_scopes(source.name_stack(written)),
        phase="backward" if source.is_backward(step.path) else "forward",
        iterations=step.iterations,
        index=end.at if cause is causes.DATA else culprit.at,
        inputs=inputs,
        input=end.value.name if cause is causes.DATA else "",
        cause=cause.kind if cause else "",
        advice=cause.advice if cause else "",
    )


def _fills(constant: Element, scatter: Element) -> bool:
    """Whether it is the infinity that the scatter's result starts from."""
    assert scatter.value.step
    start = trail(Element(scatter.value.step.operands[0], scatter.at), np.isinf)
    return bool(start) and start[-1].value is constant.value and not constant.value.name


def _unused_branch(steps: list[Element], derivative: Derivative) -> source.Line | None:
    """The `where` whose zero for a branch that it did not take met the NaN in the backward pass."""

    def backward(found: Iterable[Element]) -> list[Element]:
        """Without what `jax.checkpoint` repeats of the forward pass."""
        return [x for x in found if source.is_backward(x.path) and not source.is_repeated(x.path)]

    # The cotangent may have met the same trouble a step before, and be a NaN already.
    earlier = (x for last in backward(steps)[-1:] for x in last.operands())
    for step in backward([*reversed(steps), *(e for x in earlier for e in trail(x, not_finite))]):
        if step.path[-1].primitive.name in ("mul", "div"):
            for zero in backward(each for x in step.operands() for each in trail(x, is_zero)):
                if (written := derivative.written(zero.path))[-1].primitive.name == "select_n":
                    return source.line_of(written)
    return None


def _operands(result: Element) -> str:
    """The numbers that an elementwise operation read, or the types and ranges of the arrays."""

    def outline(array: Any) -> str:
        kind = jax.typeof(array).str_short()
        if not np.size(array) or not jnp.issubdtype(array.dtype, jnp.number):
            return kind
        values = np.real(np.asarray(array))
        return f"{kind} from {values.min().item():.6g} to {values.max().item():.6g}"

    assert result.value.step
    numbers = [f"{each.number.item():.6g}" for each in result.operands()]
    numbers += [str(y) for key, y in result.path[-1].params.items() if key == "y"]  # an exponent
    return ", ".join(numbers or [outline(each.array) for each in result.value.step.operands])


def _subscript(entry: Element) -> str:
    return str(list(entry.at)) if entry.at else ""


def _is_inexact(leaf: Any) -> bool:
    return is_real(leaf) or bool(jnp.issubdtype(getattr(leaf, "dtype", int), jnp.complexfloating))


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    """At least `count` names for the positional arguments of `fn`."""
    try:
        every = inspect.signature(fn).parameters.values()
    except ValueError:
        every = ()  # type: ignore[assignment]
    names = [each.name for each in every if each.kind < each.VAR_POSITIONAL]
    return [*names, *(f"args[{i}]" for i in range(len(names), count))]
