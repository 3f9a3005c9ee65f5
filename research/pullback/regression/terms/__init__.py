"""The kinds of term beside plain columns. `term.py` says what a kind gives."""
