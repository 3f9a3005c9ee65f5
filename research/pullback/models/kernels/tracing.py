"""Which kernels a network runs, read from its traced program, so that the list cannot be stale."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import jaxprs_in_params

_MODELS = Path(__file__).parents[1]
_KINDS = ("native_kernels", "custom_gradients", "library_kernels")

Size = TypeVar("Size")


class Kernel(NamedTuple):
    """One use of a kernel. `scope` is the enclosing `jax.named_scope`, such as a layer's name."""

    kind: str
    name: str
    scope: str


def kernels_of(loss: Callable[..., Any], params: Any, *inputs: Any) -> list[Kernel]:
    """Of a scalar loss and of its gradient, in order. The arguments need only shapes and types."""
    # Differentiation replaces a function that has its own rule, so only the first trace shows it.
    traces = (jax.make_jaxpr(each)(params, *inputs) for each in (loss, jax.grad(loss)))
    return [kernel for trace in traces for kernel in _walk(trace.jaxpr)]


def first_alike(
    kernels_at: Callable[[Size], list[Kernel]], smaller: Iterable[Size], full: Size
) -> tuple[Size, list[Kernel]]:
    """The first of the `smaller` sizes that runs the kernels of `full`, or else `full` itself.

    Kernels are chosen by shape, so just any small batch would miss some.
    """
    wanted = kernels_at(full)
    sizes = (size for size in dict.fromkeys(smaller) if size == full or kernels_at(size) == wanted)
    return next(sizes, full), wanted


def describe(kernels: list[Kernel]) -> dict[str, str]:
    """The names of each kind that is in use. Native kernels are listed even if there are none."""
    names = {kind: sorted({k.name for k in kernels if k.kind == kind}) for kind in _KINDS}
    return {
        kind: ", ".join(own) or "none" for kind, own in names.items() if own or kind == _KINDS[0]
    }


def _walk(jaxpr: Any) -> Iterator[Kernel]:
    native, custom, xla = _KINDS
    for equation in jaxpr.eqns:
        primitive, scope = equation.primitive.name, str(equation.source_info.name_stack)
        inner = list(jaxprs_in_params(equation.params))
        if primitive == "ffi_call":  # the target is package.module.handler.dtype
            yield Kernel(native, ".".join(equation.params["target_name"].split(".")[-3:-1]), scope)
        elif primitive == "conv_general_dilated":
            yield Kernel(xla, "convolution", scope)
        elif primitive.startswith(("custom_vjp_call", "custom_jvp_call")):
            source = inner[0].debug_info
            if (file := Path(source.func_filename or "")).is_relative_to(_MODELS):
                yield Kernel(custom, f"{file.stem}.{source.func_name.lstrip('_')}", scope)
        for each in inner:
            yield from _walk(each)
