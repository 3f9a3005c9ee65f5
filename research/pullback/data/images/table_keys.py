"""How to read a table of image files. A config has these keys, and is read without pandas."""

from pullback.settings import Section


class TableKeys(Section):
    """The columns that hold paths and labels. One that is not set is found by its usual names.

    Attributes:
        image_dir: The folder that the paths start from, itself relative to the table's.
    """

    path_column: str | None = None
    label_column: str | None = None
    image_dir: str | None = None
