"""Graph rewrites. Each keeps value and gradient; its docstring says where rounding differs."""
