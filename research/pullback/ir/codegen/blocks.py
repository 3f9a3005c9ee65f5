"""Schedule long chains to run a cache-sized block of rows at a time.

Steps get levels. Odd levels hold the long steps, and those of one length share a loop; even levels
hold what must see a whole vector. A long step goes as late as its users allow, so that a term's
forward and backward work meet in one loop and the data are read once.
"""

import itertools
from collections import defaultdict

from pullback.ir.calls import Rows
from pullback.ir.codegen.selection import Step, holder
from pullback.ir.graph import Node

BLOCK = 512
MIN_ROWS = 4 * BLOCK


def schedule(steps: list[Step]) -> list[list[Step]]:
    """The steps in groups. A group of more than one runs in blocks."""
    producer = {step.node: step for step in steps}
    long = {step for step in steps if step.divisible and step.length >= MIN_ROWS}
    users: dict[Step, list[tuple[Step, bool]]] = defaultdict(list)
    level: dict[Step, int] = {}
    for step in steps:
        earliest = 0
        for read in step.reads:
            if source := producer.get(holder(read)):
                together = step in long and source in long and flows(source, read.node, step)
                together &= isinstance(read, Rows)
                users[source].append((step, together))
                earliest = max(earliest, level[source] + (source in long and not together))
        level[step] = earliest + (earliest % 2 != (step in long))
    for step in reversed(steps):
        if step in long and users[step]:
            latest = min(level[user] - (not together) for user, together in users[step])
            level[step] = latest - (latest % 2 == 0)

    def key(step: Step) -> tuple[int, int]:
        return level[step], step.length if step in long else 0

    groups: list[list[Step]] = []
    for (_, length), members in itertools.groupby(sorted(steps, key=key), key):
        group = list(members)
        groups += [group] if length else [[step] for step in group]
    return groups


def flows(source: Step, read: Node, user: Step) -> bool:
    """Whether each row that `source` writes is the row that `user` reads."""
    return read is source.node and source.initial is None and source.length == user.length
