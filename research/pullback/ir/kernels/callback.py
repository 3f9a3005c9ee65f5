"""The kernel of the JAX fallback."""

from llvmlite import ir

from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import call


def callback(operands: Operands) -> None:
    """Calls the `callbacks.Callback` that is operand 2 on the result and operand 1."""
    result, operand, address = map(operands.integer, range(3))
    call(address, ir.VoidType(), result, operand)
