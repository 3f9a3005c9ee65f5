"""The back end that turns a program into machine code, with the kernels' own definitions."""
