"""Optax optimisers from settings, and the choice of tensors that they may change."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from pullback.display.progress import notify_once
from pullback.errors import InputError
from pullback.train import muon
from pullback.train.layout import Layout
from pullback.train.matrices import Matrix
from pullback.train.model import Model, users_code
from pullback.train.problem import Params
from pullback.train.settings import TrainSettings

_RATE_KEYS = ("lr", "schedule", "warmup_steps")
_RULE_KEYS = ("optimizer", "momentum", "beta2", "weight_decay")

_Evaluation = tuple[jax.Array, Params]  # a loss and its gradient


def trained_names(model: Model, freeze: tuple[str, ...]) -> list[str]:
    """The floating-point parameters that neither `freeze` nor the problem's own patterns match."""
    patterns = (*model.problem.frozen, *freeze)
    _require_matches("train.freeze", patterns, model.params.names)
    if not (trained := [n for n in model.differentiable() if not matches(n, patterns)]):
        raise InputError("train.freeze leaves nothing to train")
    return trained


def _require_matches(setting: str, patterns: Iterable[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise InputError(
                f"{setting}: {pattern!r} matches no tensor; the names are like "
                + ", ".join(names[:8])
            )


def sets_own_rate(given: Any) -> bool:
    """Whether a problem's optimiser is a finished transformation, which takes no learning rate."""
    return hasattr(given, "update")


class Optimizer:
    """The config's optimiser or the problem's own, over tensors by name.

    The problem's own sees the problem's pytree, so that its masks and labels apply, with None for
    each leaf that is not trained.
    """

    def __init__(self, model: Model, settings: TrainSettings, layout: Layout) -> None:
        self._model, self._settings, self._own = model, settings, model.problem.optimizer
        self._layout = layout
        ignored = _RULE_KEYS if self._own is not None else ()
        for key in ignored + (_RATE_KEYS if sets_own_rate(self._own) else ()):
            if getattr(settings, key) != TrainSettings.model_fields[key].default:
                advice = ". Give it as a function of the rate: optimizer=optax.adam"
                raise InputError(
                    f"train.{key} would have no effect, since the problem has its own optimizer"
                    + (advice if key in _RATE_KEYS else "")
                )
        if settings.optimizer == "muon":
            _require_matches("muon_excluded", model.problem.muon_excluded, model.params.names)
        needed = settings.weight_decay or settings.optimizer == "muon"
        self._matrices = model.matrices(settings.batch_size) if needed else {}
        if self._own is not None and (settings.warmup_steps or settings.schedule != "constant"):
            self._require_a_changeable_rate()

    def _require_a_changeable_rate(self) -> None:
        def step(lr: jax.Array, state: Any, trainable: Params) -> Any:
            here = (jnp.zeros(()), trainable)
            return self.step(lr, state, trainable, here, lambda there: (here[0], there))

        names = trained_names(self._model, self._settings.freeze)
        trainable = {name: self._model.tensors[name] for name in names}
        state = jax.eval_shape(self.init, trainable)
        jaxpr = jax.make_jaxpr(step)(jnp.zeros(()), state, trainable).jaxpr
        _, (reads_rate, *_) = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        if not reads_rate:
            key = "warmup_steps" if self._settings.warmup_steps else "schedule"
            raise InputError(
                f"train.{key} would have no effect, since the problem's optimizer does not read "
                "the learning rate after it has started"
            )

    def init(self, trainable: Params) -> Any:
        """The problem's own rule may start its state from the rate, as Rprop does."""
        self._check_precision(trainable)
        lr = 0.0 if self._own is None else self._settings.lr
        with self._blamed():
            return self._rule(lr).init(self._view(trainable))

    def _check_precision(self, trainable: Params) -> None:
        if not (halves := [name for name, x in trainable.items() if x.dtype.itemsize < 4]):
            return
        what = f"{halves[0]} is trained in {trainable[halves[0]].dtype}"
        advice = 'Let init give float32, and set train.precision = "bfloat16"'
        adam = self._own is None and self._settings.optimizer != "sgd"
        if adam and any(trainable[name].dtype == jnp.float16 for name in halves):
            raise InputError(f"float16 parameters cannot hold AdamW's small numbers. {advice}")
        notify_once(f"Warning: {what}, which rounds small updates away. {advice}.")

    def _blamed(self) -> Any:
        return nullcontext() if self._own is None else users_code("optimizer")

    def step(
        self,
        lr: jax.Array,
        state: Any,
        trainable: Params,
        here: _Evaluation,
        elsewhere: Callable[[Params], _Evaluation],
    ) -> tuple[Params, Any]:
        """The next parameters and state. `elsewhere` evaluates the same batch for a line search."""

        def named(tree: Any) -> Params:
            return tree if self._own is None else self._model.params.tensors(tree, trainable)

        @jax.custom_jvp
        def value_fn(tree: Any) -> jax.Array:
            return elsewhere(named(tree))[0]

        @value_fn.defjvp
        def _(trees: Any, tangents: Any) -> tuple[jax.Array, Any]:
            value, gradient = elsewhere(named(*trees))  # already summed over the devices
            return value, optax.tree.vdot(gradient, named(*tangents)).real.astype(value.dtype)

        params, gradient, rule = self._view(trainable), self._view(here[1]), self._rule(lr)
        if self._own is not None and not sets_own_rate(self._own):
            state = with_hyperparameters(state, hyperparameters(rule.init(params)))
        with self._blamed():
            updates, state = optax.with_extra_args_support(rule).update(
                gradient, state, params, value=here[0], grad=gradient, value_fn=value_fn
            )
        return optax.apply_updates(trainable, named(updates)), state

    def _view(self, tensors: Params) -> Any:
        return tensors if self._own is None else self._model.params.partial_tree(tensors)

    def _rule(self, lr: jax.Array | float) -> optax.GradientTransformation:
        if self._own is None:
            excluded = self._model.problem.muon_excluded
            return build(self._settings, lr, self._matrices, excluded, self._layout)
        rule = self._own if sets_own_rate(self._own) else self._own(lr)
        # Either way a chain of two, so that a resumed run may turn clipping on.
        clip = self._settings.clip
        return optax.chain(_clip(clip) if clip else optax.identity(), rule)


def build(
    settings: TrainSettings,
    lr: jax.Array | float,
    matrices: Mapping[str, Matrix],
    muon_excluded: tuple[str, ...] = (),
    layout: Layout | None = None,
) -> optax.GradientTransformation:
    """The optimiser at rate `lr`, which may be traced: its state does not depend on the rate.

    Weight decay applies to the `matrices`. Muon takes those whose names do not match
    `muon_excluded`, and gives every other tensor to AdamW.
    """

    def decayed(params: Params) -> Params:
        return jax.tree.map_with_path(lambda path, _: path[0].key in matrices, params)

    parts = [_clip(settings.clip)] if settings.clip else []
    if settings.optimizer == "sgd":
        if settings.weight_decay:
            parts.append(optax.add_decayed_weights(settings.weight_decay, decayed))
        return optax.chain(*parts, optax.sgd(lr, settings.momentum or None))

    adamw = optax.adamw(
        lr, settings.momentum, settings.beta2, weight_decay=settings.weight_decay, mask=decayed
    )
    if settings.optimizer == "adamw":
        return optax.chain(*parts, adamw)

    def labels(params: Params) -> dict[str, str]:
        return {
            name: "muon" if name in matrices and not matches(name, muon_excluded) else "adamw"
            for name in params
        }

    orthogonal = optax.chain(
        muon.directions(settings.momentum, matrices, layout),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(lr),
    )
    return optax.chain(*parts, optax.partition({"muon": orthogonal, "adamw": adamw}, labels))


def hyperparameters(state: Any) -> list[Any]:
    """What each `inject_hyperparams` keeps in this state, such as its rate, outermost first."""
    nodes = filter(_is_injected, jax.tree.leaves(state, is_leaf=_is_injected))
    return [each for n in nodes for each in (n.hyperparams, *hyperparameters(n.inner_state))]


def with_hyperparameters(state: Any, values: Iterable[Any]) -> Any:
    """`state` with the `hyperparameters` of another."""
    values = iter(values)

    def renewed(node: Any) -> Any:
        if not _is_injected(node):
            return node
        own = optax.tree.cast_like(next(values), node.hyperparams)
        inner = with_hyperparameters(node.inner_state, values)
        return node._replace(hyperparams=own, inner_state=inner)

    return jax.tree.map(renewed, state, is_leaf=_is_injected)


def _is_injected(node: Any) -> bool:
    return isinstance(node, optax.InjectStatefulHyperparamsState | optax.InjectHyperparamsState)


def _clip(most: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one factor, which XLA fuses into the update that follows."""

    def clipped(gradient: Any, _: object) -> Any:
        factor = most / jnp.maximum(optax.tree.norm(gradient), most)
        return optax.tree.scale(factor, gradient)

    return optax.stateless(clipped)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a shell-style pattern matches the name or one of its dotted prefixes."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, p + ".*") for p in patterns)
