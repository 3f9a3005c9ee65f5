"""One module for each value of `task` in a config; `runs.task` states the contract."""
