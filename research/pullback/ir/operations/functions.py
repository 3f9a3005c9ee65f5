"""Every elementwise function, by name.

To add one, add its record to one of these tables, and map a JAX primitive to it in
`lowering/arithmetic.py`.
"""

from pullback.ir.operations.arithmetic import ARITHMETIC
from pullback.ir.operations.derivatives import Function
from pullback.ir.operations.elementary import ELEMENTARY
from pullback.ir.operations.probabilities import PROBABILITIES
from pullback.ir.operations.special import SPECIAL

OPERATIONS: dict[str, Function] = ARITHMETIC | ELEMENTARY | SPECIAL | PROBABILITIES
