"""The process of the `pullback` command, and of `python -m pullback`."""

import os

from pullback.train.signals import hold_signals, ignore_signals


def main() -> None:
    hold_signals()
    # After `2>&-`, the next file to be opened would become stderr and receive XLA's messages.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)

    from pullback.cli.main import main as command

    try:
        command(prog_name="pullback")
    finally:
        ignore_signals()


if __name__ == "__main__":
    main()
