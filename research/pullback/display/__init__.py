"""How results, figures and progress appear in a terminal, a notebook or a report."""
