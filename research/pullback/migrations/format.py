"""A versioned JSON document, such as a run's run.json."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pullback.data.files import read_json, write_json
from pullback.errors import InputError

Document = dict[str, Any]


class Format:
    """A kind of stored document, whose "format" entry is its version.

    `migrations[0]` turns a document of version 1 into one of version 2, and so on, so adding a
    migration raises the version. They act in memory: opening a file never rewrites it.
    """

    def __init__(self, *migrations: Callable[[Document], Document]) -> None:
        self.migrations = migrations
        self.version = len(migrations) + 1

    def read(self, path: Path) -> Document:
        return self.migrated(read_json(path), path)

    def write(self, path: Path, document: Mapping[str, Any]) -> None:
        write_json(path, self.stamped(document))

    def stamped(self, document: Mapping[str, Any]) -> Document:
        """`document` with the newest version as its "format"."""
        return {"format": self.version, **document}

    def migrated(self, document: Document, path: Path) -> Document:
        """`document` in the newest version. `path` names its file in errors."""
        version = document.get("format")
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{path} is damaged: it names no format")
        if version > self.version:
            raise InputError(
                f"{path} has format {version}, and this version of Pullback reads up to "
                f"{self.version}. Upgrade Pullback to open it."
            )
        try:
            for migrate in self.migrations[version - 1 :]:
                document = migrate(document)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is damaged: {cause}") from None
        return document | {"format": self.version}
