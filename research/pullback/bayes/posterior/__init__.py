"""A posterior's draws, whatever method made them: diagnostics, plots, files, LOO and checks."""
