"""Which folders of a data set are its training, validation and test splits."""

import re
from collections.abc import Sequence

_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = _NAMES | dict.fromkeys(("dev", "eval", "evaluation"), "validation")


def plain_splits(names: Sequence[str]) -> dict[str, str]:
    """The split of each name that is nothing but a split's, in any case."""
    return {name: _NAMES[name.lower()] for name in names if name.lower() in _NAMES}


def worded_splits(names: Sequence[str]) -> dict[str, str]:
    """The split of each name like training_set, seg_test or Val2017, if the folders are splits.

    One such word proves nothing, for bullet_train and test_tube are classes. So most of the folders
    must have one, and they must not all name the same split.
    """
    found = {}
    for name in names:
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
        stems = [re.sub(r"(set|data|images)$", "", word) for word in words]
        if len(splits := {_WORDS[stem] for stem in stems if stem in _WORDS}) == 1:
            found[name] = splits.pop()
    varied = len(set(found.values())) > 1 or len(names) == 1
    return found if varied and 2 * len(found) > len(names) else {}
