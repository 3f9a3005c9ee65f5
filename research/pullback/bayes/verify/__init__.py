"""Whether a program computes the model: beside the plain interpreter, and beside NumPyro."""
