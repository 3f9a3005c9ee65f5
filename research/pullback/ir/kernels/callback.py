"""The kernel of the JAX fallback."""

from llvmlite import ir

from pullback.ir.kernels.operands import Operands
from pullback.ir.kernels.values import WORD


def callback(operands: Operands) -> None:
    """Calls the `callbacks.Callback` that is operand 2 on the result and operand 1."""
    result, operand, address = (operands.integer(position).raw for position in range(3))
    builder, kind = operands.length.builder, ir.FunctionType(ir.VoidType(), [WORD] * 2)
    builder.call(builder.inttoptr(address, kind.as_pointer()), [result, operand])
