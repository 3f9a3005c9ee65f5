"""Whose turn it is among the tests that are too many for every run.

The turn is a number that follows from the package's source in the last commit. So a rebased commit
keeps it, and a failure is not escaped by a commit that leaves the source alone. PULLBACK_TURN
chooses another. As a script, this prints the turn for `.ci/run`.
"""

import os
import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

SUITES = ("slow", "quick")
EXTRAS = ("R", "transformers", "timm", "exhaustive")


@dataclass(frozen=True)
class Turn:
    """Its choices are digits of the number, so that every combination of them comes up."""

    number: int

    @property
    def on_newest_jax(self):
        return SUITES[self.number % len(SUITES)]

    @property
    def extra(self):
        return EXTRAS[self.number // len(SUITES) % len(EXTRAS)]

    def has_slow_tests_of(self, file):
        """Half of the files. This digit lies above those of all the shares."""
        return zlib.crc32(file.encode()) % 2 == self.number // 1024 % 2

    def share(self, cases, one_in):
        """Every nth case, and at least one."""
        first = self.number // (len(SUITES) * len(EXTRAS)) % max(1, min(one_in, len(cases)))
        return cases[first::one_in]


def current():
    """It is left in the environment, so that the processes which this one starts agree."""
    if not os.environ.get("PULLBACK_TURN"):
        tree = subprocess.getoutput(f'git -C "{Path(__file__).parent}" rev-parse HEAD:research')
        os.environ["PULLBACK_TURN"] = str(int(tree[:4], 16) if tree.isalnum() else 0)
    return Turn(int(os.environ["PULLBACK_TURN"]))


if __name__ == "__main__":
    turn = current()
    print(turn.number, turn.on_newest_jax, turn.extra)
