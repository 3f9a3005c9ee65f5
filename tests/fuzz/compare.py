"""One model on every engine and with passes switched off, against NumPyro's potential under XLA."""

import contextlib
import dataclasses
import functools
import math
import time
import traceback
import warnings
from unittest import mock

import jax
import numpy as np
import numpyro
from numpyro.infer.util import potential_energy

import pullback as pb
from pullback.bayes.reparam import centring
from pullback.bayes.reparam.affine import TooCostly
from pullback.bayes.reparam.coordinates import Transformed
from pullback.bayes.reparam.marginal import integrate_out
from pullback.bayes.reparam.target import as_written, gradient_cost
from pullback.ir.backends.compiled.executable import Compiled
from pullback.ir.codegen.blocks import BLOCK
from pullback.ir.operations.identities import RULES
from pullback.ir.passes import Passes

from ..poison import poisoned
from . import models

TOLERANCE = 1e-10
HUGE = 1e9
SWITCHES = [field.name for field in dataclasses.fields(Passes) if field.name != "compile"]
# Of the programs, those that get each costly comparison. Long ones are always compiled.
SHARES = {
    "compiled": 0.4,
    "passes off": 0.25,
    "compiled with passes off": 0.1,
    "reparameterised": 0.5,
}
# The rewrites that say when they apply, by some words of their remarks.
REWRITES = {
    "rows merged": "merge_rows",
    "sufficient statistics": "sufficient_statistics",
    "sorted by group": "sort_rows",
    "by the covariance": "dense_covariance",
    "as one vector": "vectorise",
    "in place": "in_place",
    "scaled products": "scaled_products",
    "square of its carry": "squared_carries",
}
# XLA's time to compile is the largest cost of a program. Later versions lack the last option.
QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_max_isa": "AVX",  # with fused multiply-adds, XLA can lose the place of a maximum
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
    "xla_cpu_parallel_codegen_split_count": 1,
} | ({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {})


@dataclasses.dataclass
class Outcome:
    """`met` names what the program exercised, as "kind: name". `error` is in tolerances."""

    seed: int
    faults: list[str] = dataclasses.field(default_factory=list)
    skipped: bool = False
    met: list[str] = dataclasses.field(default_factory=list)
    error: float = 0.0
    seconds: float = 0.0


class Xla:
    """The value at a point, and its slopes along some directions.

    They are found in forward mode, which compiles twice as fast as the reverse, and in which NaN
    in a branch that is not taken does no harm.
    """

    def __init__(self, text, sites, options):
        model, data = models.load(text)
        ends = np.cumsum([math.prod(shape) for shape in sites.values()])

        def split(x):
            pieces = zip(sites.items(), np.split(x, ends[:-1]), strict=True)
            return {name: piece.reshape(shape) for (name, shape), piece in pieces}

        def log_density(params):
            return -potential_energy(model, (), data, params)

        self._split, zeros = split, split(np.zeros(ends[-1]))
        with jax.enable_x64(), numpyro.validation_enabled(False):
            along = jax.jit(lambda x, v: jax.jvp(log_density, (x,), (v,)))
            self._along = along.lower(zeros, zeros).compile(options)

    def __call__(self, x, directions):
        with jax.enable_x64():
            at = self._split(x)
            results = np.array([self._along(at, self._split(each)) for each in directions])
        return results[0, 0], results[:, 1]


def check(seed, text=None):
    """The outcome for the program of a seed, or for other source code of that form."""
    outcome = _check(seed, text, QUICKLY)
    # Unoptimised, XLA has been seen to lose the place of a minimum, so its defaults decide.
    return _check(seed, text, {}) if outcome.faults else outcome


def _check(seed, text, options):
    outcome, start = Outcome(seed), time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # Not always, since poison changes how memory is laid out.
            with poisoned() if seed % 4 == 3 else contextlib.nullcontext():
                Comparison(outcome, text or models.source(seed), options).run()
        except Exception:
            outcome.faults.append(traceback.format_exc(limit=-6))
    outcome.met, outcome.seconds = sorted(set(outcome.met)), time.process_time() - start
    return outcome


class Comparison:
    """Writes what it finds into `outcome`."""

    def __init__(self, outcome, text, options):
        self.outcome, self.rng = outcome, np.random.default_rng([outcome.seed, 1])
        self.text = text
        model, data = models.load(text)
        is_x64 = self.rng.random() < 0.5
        with jax.enable_x64(is_x64), applied_identities() as identities:
            self.density = pb.lower(model, **data)
        outcome.met += [f"identity: {name}" for name in identities]
        outcome.met.append(f"caller: float{64 if is_x64 else 32}")
        size = self.density.size
        self.points = self.rng.uniform(-1, 1, (2, size))
        # Few parameters are taken one by one. A wrong one among many shows in any random direction.
        self.directions = np.eye(size) if size <= 12 else self.rng.normal(size=(4, size))
        self.xla = Xla(text, self.density.sites, options)
        self.expected = [self.xla(x, self.directions) for x in self.points]
        self.interpreted = [self.density.value_and_grad(x)[1] for x in self.points]

    def run(self):
        if not all(np.abs(np.append(*each)).max() < HUGE for each in self.expected):
            self.outcome.skipped = True
            return
        density, met = self.density, self.outcome.met
        longest = max((each.length for each in density.program.instructions), default=0)
        self.on_engines("", density, longest >= BLOCK or self.chosen("compiled"))
        met += [f"kernel: {each.kernel}" for each in density.program.instructions]
        met += [f"fallback: {each}" for each in density.residual_causes.values()]
        said = " ".join(each.text for each in density.program.remarks if each.applied)
        rewrites = [name for words, name in REWRITES.items() if words in said]
        met += [f"rewrite: {name}" for name in rewrites]
        if self.chosen("passes off"):
            one = str(self.rng.choice(rewrites or SWITCHES))
            some = [name for name in SWITCHES if self.rng.random() < 0.5]
            self.without([[one], [one], some, SWITCHES][self.rng.integers(4)])
        if self.chosen("reparameterised") and not density.residual:
            self.reparameterised()

    def chosen(self, comparison):
        return self.rng.random() < SHARES[comparison]

    def without(self, passes):
        try:
            density = self.density.with_passes(**dict.fromkeys(passes, False))
        except pb.InputError as error:
            if "in_place" in passes and "GB of memory" in str(error):
                return  # a loop that fills a long array then keeps a copy for each step
            raise
        self.outcome.met += [f"pass off: {name}" for name in passes]
        variant = f" without {', '.join(passes)}"
        self.on_engines(variant, density, self.chosen("compiled with passes off"))

    def on_engines(self, variant, density, compiled):
        self.against_xla("interpreter" + variant, density.value_and_grad)
        self.outcome.met.append("compared: interpreter")
        if not (compiled and isinstance(native := density.native(), Compiled)):
            return
        self.against_xla("compiled" + variant, native.run)
        self.outcome.met.append("compared: compiled" + " with passes off" * bool(variant))
        if native.compiled.has_shards:
            self.outcome.met.append("compared: threads")
            cases = [(x, np.append(*native.run(x))) for x in self.points]
            team = density.native(threads=3)
            # Many times, since helpers take only the shards that they arrive in time for.
            if any((np.append(*team.run(x)) != alone).any() for x, alone in cases * 10):
                self.outcome.faults.append(f"compiled{variant}: threads change the result")

    def against_xla(self, label, run):
        """Entries of the gradient are held to the interpreter's too, which blurs none of them."""
        cases = zip(self.points, self.expected, self.interpreted, strict=True)
        for x, (value, slopes), interpreted in cases:
            ours, gradient = run(x)
            # An entry may be a small sum of large terms, for which the largest entry stands.
            scale = np.fmin(1 + np.abs(interpreted) + 0.01 * np.abs(interpreted).max(), HUGE)
            along = np.sqrt(self.directions**2 @ scale**2)
            if not (
                self.agree(f"{label}: value", ours, value, 1 + abs(value))
                and self.agree(f"{label}: slope", self.directions @ gradient, slopes, along)
                and self.agree(f"{label}: gradient", gradient, interpreted, scale)
            ):
                return

    def agree(self, label, ours, theirs, scale):
        ours, theirs = np.atleast_1d(ours, theirs)
        errors = np.nan_to_num(np.abs(ours - theirs) / (TOLERANCE * scale), nan=np.inf)
        worst = errors.argmax()
        if errors[worst] > 1:
            self.outcome.faults.append(f"{label}[{worst}] is {ours[worst]}, not {theirs[worst]}")
        else:
            self.outcome.error = max(self.outcome.error, float(errors[worst]))
        return errors[worst] <= 1

    def reparameterised(self):
        """The sampler's programs with effects integrated out, and with effects centred."""
        joint = as_written(self.density)
        cost = gradient_cost(self.density.program)
        if (target := integrate_out(joint, cost)) is not joint:
            self.in_coordinates("integrated out", Transformed(target))
        if sites := centring.location_scale_sites(joint, list(target.sites)):
            with contextlib.suppress(TooCostly):
                budget = centring.Budget(cost, 10 * cost + 1e4)
                centred, *_ = centring.centre(joint, target, sites, self.points, budget)
                self.in_coordinates("centred", Transformed(centred))

    def in_coordinates(self, label, coordinates):
        """The value is XLA's where the point leads, and the gradient is that of the value."""
        run, row = coordinates.native(gradients=1).run, self.points[0][coordinates.positions]
        value, gradient = run(row)
        if np.isinf(value):
            # Flat priors and factors can make the effects' posterior improper. The sampler takes
            # no coordinates whose density is not finite.
            self.outcome.met.append(f"not finite: {label}")
            return
        self.outcome.met.append(f"compared: {label}")
        (point,), (gap,) = coordinates.restore(row[None], self.rng)
        expected, _ = self.xla(point, self.directions[:1])
        self.agree(f"{label}: value", value + gap, expected, 100 * (1 + abs(expected) + abs(gap)))
        if "stop_gradient" in self.text:
            return
        direction = self.rng.normal(size=len(row)) / len(row) ** 0.5
        slope = gradient @ direction
        # A kink may lie within a step, but hardly on both sides within the shortest.
        differences = [
            (4 * run(row + h * direction)[0] - run(row + 2 * h * direction)[0] - 3 * value)
            / (2 * h)
            for h in (1e-4, -1e-4, 1e-6, -1e-6)
        ]
        nearest = min(differences, key=lambda each: abs(each - slope))
        self.agree(f"{label}: slope", slope, nearest, 1e5 * (1 + abs(slope) + 0.01 * abs(value)))


@contextlib.contextmanager
def applied_identities():
    names = set()

    def watched(rule):
        @functools.wraps(rule)
        def watching(*args):
            if (result := rule(*args)) is not None:
                names.add(rule.__name__)
            return result

        return watching

    with mock.patch.dict(RULES, {op: [*map(watched, rules)] for op, rules in RULES.items()}):
        yield names
