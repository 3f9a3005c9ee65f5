"""From a seed to the source code of a NumPyro model and its data."""

import linecache
import textwrap
from collections import Counter, defaultdict

import numpy as np

from pullback.ir.codegen.blocks import MIN_ROWS

from . import grammar
from .sizes import LARGEST, size

# The ranges of a number of rows, and how often each is chosen.
ROWS = {(1, 16): 20, (16, 300): 42, (300, 2046): 8, (2047, 4095): 7, (4095, 9000): 19}
ROWS[9000, LARGEST + 7] = 4
SMALL = 0.98
MOST_CELLS = 40_000  # of an array of rows by a width
MOST_GROUPED_CELLS = 2**26  # rows times groups, which a scan keeps if it cannot work in place


def source(seed):
    """A module that defines `model` and its keyword arguments `data`."""
    writer = Writer(np.random.default_rng(seed))
    for _ in range(1 if writer.is_small else writer.choose({1: 3, 2: 1})):
        writer.add_table()
    names = [line.partition(" ")[0] for line in writer.data]
    return "\n".join(
        [
            grammar.IMPORTS,
            f"rng = np.random.default_rng({seed})",
            *writer.data,
            f"data = dict({', '.join(f'{name}={name}' for name in names)})\n\n",
            f"def model({', '.join(names)}):",
            textwrap.indent("\n".join(writer.lines), "    "),
            "",
        ]
    )


def load(text, name="model.py"):
    """The model and its data. Tracebacks and listings quote `text` under the given name."""
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    module = {}
    exec(compile(text, name, "exec"), module)
    return module["model"], module["data"]


class Fields(dict):
    """The fields of one piece, each of which is made when it is first named."""

    def __init__(self, writer, given):
        super().__init__(given)
        self.writer = writer

    def __missing__(self, field):
        kind = field.rstrip("23")
        self[field] = self.writer.make(kind, self, field.removeprefix(kind))
        return self[field]


class Writer:
    """Collects the lines that make the data, and those of the model's body."""

    def __init__(self, rng):
        self.rng, self.data, self.lines = rng, [], []
        self.counts = Counter()
        # Most models have one term, few steps and flat priors, which makes them quick to check.
        self.is_small = rng.random() < SMALL
        self.made = defaultdict(list)  # names by what they stand for, so that they are used again

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def choose(self, weights):
        shares = np.array([*weights.values()])
        return [*weights][self.rng.choice(len(shares), p=shares / shares.sum())]

    def name(self, letter):
        self.counts[letter] += 1
        return f"{letter}{self.counts[letter]}"

    def fill(self, piece, **given):
        return piece.format_map(Fields(self, given))

    def write(self, piece, letter=None, **given):
        """Adds a piece to the body. With a `letter`, its value gets a name, which is returned."""
        lines = self.fill(piece, **given).replace("\n    ", "\n").split("\n")
        name = letter and self.name(letter)
        self.lines += [*lines[:-1], f"{name} = {lines[-1]}" if name else lines[-1]]
        return name

    def datum(self, piece, letter, **given):
        text, name = self.fill(piece, **given), self.name(letter)
        self.data.append(f"{name} = {text}")
        return name

    def shared(self, key, make, reuse=0.5):
        """What was made for `key` before, with the probability `reuse`, or else a new one."""
        if self.made[key] and self.rng.random() < reuse:
            return self.pick(self.made[key])
        new = make()
        self.made[key].append(new)
        return new

    def add_table(self):
        """Terms over one number of rows. Tables share their scalars and may share their effects."""
        self.rows = size(self.rng, *self.choose(ROWS))
        self.widest = int(np.clip(MOST_CELLS // self.rows, 2, 140))
        self.columns = self.pick([grammar.COLUMNS, grammar.COLUMNS, grammar.REPEATING_COLUMNS])
        self.is_regression = self.rng.random() < 0.12
        # The steps that are left for rows made from other rows.
        self.steps = self.choose({1: 3, 2: 1}) if self.is_small else int(self.rng.integers(2, 9))
        for _ in range(1 if self.is_small else self.choose({1: 2, 2: 1})):
            if (kind := self.rng.random()) < 0.08:
                self.steps -= 1
                self.write(self.pick(grammar.TERMS))
            elif kind < (0.4 if self.rows >= MIN_ROWS else 0.12):
                self.steps -= self.rng.random() < 0.7
                self.write(self.pick(grammar.TWO_PASS_TERMS))
            elif kind < 0.75 and self.is_small and not self.is_regression:
                self.write(self.pick(grammar.PLAIN_TERMS))
            else:
                self.observe()

    def observe(self):
        is_gaussian = self.is_regression and self.rng.random() < 0.5
        self.steps -= self.is_small and not self.is_regression and self.rng.random() < 0.5
        likelihood, piece = self.pick(grammar.GAUSSIAN if is_gaussian else grammar.LIKELIHOODS)
        width = self.width()
        self.write(
            self.pick(grammar.OBSERVATIONS),
            likelihood=self.fill(likelihood, w=width),
            y=self.datum(piece, "y", w=width),
            missing=0 if "integers" in piece else "np.nan",
        )

    def width(self):
        widest = min(self.widest, self.choose({5: 6, 20: 3, 140: 1}))
        return self.shared(("w", self.widest), lambda: size(self.rng, 1, widest), 0.7)

    def groups(self):
        """Often with a few rows each, so that groups end close to any boundary between blocks."""
        n = self.rows
        ends = self.pick([(1, 8), (2, 40), (2, 40), *[(n // 24, n // 4)] * 4, (n // 4, n + 9)])
        low, high = (int(np.clip(end, 1, MOST_GROUPED_CELLS // n)) for end in ends)
        return self.shared(("k", n), lambda: size(self.rng, low, high))

    def has_flat_prior(self):
        return self.rng.random() < (0.95 if self.is_small and not self.is_regression else 0.5)

    def latent(self, letter, *shape):
        def new():
            pieces = grammar.LATENTS + grammar.VECTOR_LATENTS * (len(shape) == 1)
            piece = grammar.FLAT if self.has_flat_prior() else self.pick(pieces)
            return self.write(piece, letter, size=", ".join(map(str, shape)))

        return self.shared(("latent", *shape), new)

    def scalar(self):
        if self.steps > 0 and not self.is_regression and self.rng.random() < 0.1:
            self.steps -= 1
            return self.write(self.pick(grammar.SCALARS), "s")
        if not self.has_flat_prior() and self.rng.random() < 0.5:
            return self.shared("s", lambda: self.write('sample("{N}", {real})', "s"))
        return f"{self.shared('b', lambda: self.latent('b', 4), 1)}[{self.rng.integers(4)}]"

    def positive(self):
        is_flat = self.has_flat_prior()
        return self.write("jnp.exp({s})" if is_flat else 'sample("{N}", {positive})', "p")

    def vector(self):
        """Rows: new ones, or sometimes those that something else reads too."""
        return self.shared(("x", self.rows), self.new_vector, 0.15)

    def new_vector(self):
        if self.steps <= 0 and self.rng.random() < 0.03:
            width = size(self.rng, 1, min(2 * LARGEST // self.rows + 2, 1100))
            return self.write("{X} @ {v}", "x", w=width)
        if self.steps <= 0:
            is_plain = self.is_small and self.rng.random() < 0.5
            return self.write(self.pick(grammar.LINEAR[: 12 if is_plain else None]), "x")
        self.steps -= 1
        if self.is_regression:
            return self.write(self.pick(["{x} + {x2}"] * 4 + ["{x} - {x2}", "{s} + {x}"]), "x")
        kinds = {"UNARY": 4, "BINARY": 6, "MOVES": 4, "SCATTERS": 2, "SEARCHES": 1, "BRANCHES": 3}
        kind = self.choose(kinds | {"LOOPS": 4, "REDUCTIONS": 2, "DENSE": 1})
        piece = self.pick(getattr(grammar, kind))
        if kind == "DENSE":
            width = size(self.rng, 1, self.choose({8: 2, 140: 3}))
            return self.write(f"({piece})[{{g}} % {{w}}] + {{x}}", "x", w=width)
        if kind in ("UNARY", "BINARY"):
            operands = ["{x}", self.pick(["{x2}", "{x2}", "{x2}", "{s}", "{d}"])]
            a, b = operands[:: self.pick([1, -1]) if kind == "BINARY" else 1]
            piece = piece.replace("{a}", a).replace("{b}", b)
        return self.write(piece, "x")

    def function(self):
        inner = self.fill(self.pick(grammar.UNARY[:14]), a="b")
        outer = self.fill(self.pick(grammar.BINARY), a="a", b=f"({inner})")
        return self.write(f"lambda a, b: {outer}", "f")

    def make(self, kind, fields, digit):
        """A field of `grammar`. Those of one piece share a width, and by digit their groups."""
        n, k = self.rows, f"k{digit}"
        match kind:
            case "n":
                return n
            case "w":
                return self.width()
            case "k":
                return self.groups()
            case "j":
                return int(self.pick([0, 1 % n, n - 1, *self.rng.integers(n, size=2)]))
            case "c":
                return self.pick(["0.0", "1.0", "0.5", "(-1.0)", "2.0", "0.37", "(-0.81)"])
            case "B":
                return self.rng.random() < 0.35
            case "N":
                return self.name("site")
            case "real" | "positive":
                return self.fill(self.pick(getattr(grammar, kind.upper())))
            case "column":
                return f"({self.fill(self.pick(self.columns))})"
            case "d":
                return self.shared(("d", n), lambda: self.datum(self.pick(self.columns), "d"), 0.3)
            case "m":
                return self.shared(("m", n), lambda: self.datum(self.pick(grammar.MASKS), "m"))
            case "g":
                piece, count = self.pick(grammar.GROUPS), fields[k]
                return self.shared(("g", n, count), lambda: self.datum(piece, "g", k=count), 0.7)
            case "X":
                rows = "[{g}]" if self.columns is grammar.REPEATING_COLUMNS else ""
                piece = f"rng.normal(size=({'{k}' if rows else n}, {{w}})){rows} / {{w}} ** 0.5"
                return self.datum(piece, "X", w=fields["w"])
            case "s":
                return self.scalar()
            case "p":
                return self.shared("p", self.positive, 0.7)
            case "q":
                return f"({self.fill(self.pick(grammar.SCALES))})"
            case "x":
                return self.vector()
            case "z":
                return self.latent("z", n)
            case "u":
                return self.latent("u", fields[k])
            case "v":
                return self.latent("v", fields["w"])
            case "U":
                return self.latent("U", fields[k], fields["w"])
            case "M":
                return self.write(self.pick(grammar.MATRICES), "M", w=fields["w"])
            case "A":
                return self.write(self.pick(grammar.COVARIANCES), "A", w=fields["w"])
            case "F":
                return self.function()
        raise KeyError(kind)
