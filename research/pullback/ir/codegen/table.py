"""Every kernel by name, and its opcode."""

from pullback.ir.codegen.patterns import FUSED, PLAIN, sum_softplus
from pullback.ir.kernels import indexing, ordering, products, routines, sequential, triangular
from pullback.ir.kernels.encoding import Control
from pullback.ir.kernels.operands import Kernel

SCALAR = ".scalar"  # the suffix of a kernel's form for one number

PATTERNS = {pattern.name: pattern for pattern in PLAIN + FUSED}
PATTERNS |= {name + SCALAR: each for name, each in PATTERNS.items() if each.has_scalar_form}
SUMS = frozenset(pattern.name for pattern in PLAIN + FUSED if pattern.sums)

KERNELS: dict[str, Kernel] = {
    **{pattern.name: pattern.vector_kernel for pattern in PLAIN + FUSED},
    **{p.name + SCALAR: p.scalar_kernel for p in PLAIN + FUSED if p.has_scalar_form},
    "jax": routines.callback,
    "sum_softplus": sum_softplus,
    "copy": indexing.copy,
    "copy" + SCALAR: indexing.copy_scalar,
    "fill": indexing.fill,
    "fill" + SCALAR: indexing.copy_scalar,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "repeat_runs": indexing.repeat_runs,
    "sum_runs": indexing.sum_runs,
    "sum_short_runs": indexing.sum_short_runs,
    "copy_ranges": indexing.copy_ranges,
    "sum_ranges": indexing.sum_ranges,
    "sum_groups": indexing.sum_groups,
    "tile": indexing.tile,
    "sum_tiles": indexing.sum_tiles,
    "matvec": products.matvec,
    "vecmat": products.vecmat,
    "matmul": products.matmul,
    "recurrence": sequential.recurrence,
    "take": indexing.take,
    "put": indexing.put,
    "put_extreme": indexing.put_extreme,
    "put_product": indexing.put_product,
    "argsort": ordering.argsort,
    "cumsum": sequential.cumsum,
    "row_max": sequential.row_max,
    "cholesky": triangular.cholesky,
    "lu": triangular.lu,
    "solve": triangular.solve,
    "routines": routines.routines,
}

OPCODES = {control.name.lower(): int(control) for control in Control} | {
    name: opcode for opcode, name in enumerate(KERNELS, len(Control))
}
