"""Every stored format's version, and the migrations that bring an older file up to date.

The rest of the package reads and writes only the newest form of each.
"""
