"""The errors that a user is meant to read, as opposed to faults of the program."""

import difflib
import errno
import os
from collections.abc import Iterable


class InputError(ValueError):
    """A file, config, model or argument that cannot be used. The message names it and the cause."""


class Unsupported(InputError):
    """A model that Pullback cannot run, though nothing need be wrong with it."""


class RunFailed(RuntimeError):
    """Work that started from usable input and could not finish, such as training that diverged."""


class DiskFailed(RunFailed, InputError):
    """A full or faulty disk. It is a failure, which `except InputError` around a save sees too."""


def cannot_write(path: str | os.PathLike[str], error: OSError, advice: str = "") -> InputError:
    """The error to raise for a failed write: the disk's fault, or else that of the path chosen."""
    disk = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
    message = f"cannot write {os.fspath(path)}: {error.strerror or error}. {advice}"
    return (DiskFailed if disk else InputError)(message.rstrip(". "))


def first_line(error: BaseException) -> str:
    """The start of a library's long message, without its full stop, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message about the unknown `name`, or "" if nothing is close."""
    folded = {str(option).casefold(): str(option) for option in valid}
    close = difflib.get_close_matches(name.casefold(), folded, n=3, cutoff=cutoff)
    return f" Did you mean {' or '.join(repr(folded[c]) for c in close)}?" if close else ""
