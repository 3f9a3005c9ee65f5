"""Rotary causal attention. Both handlers take 16 queries at a time against the keys before them.

Their arguments are queries (heads, H, B, T), keys and values (K, H, B, T) and angles
(T / 16, H / 2, 2, 16), with T a multiple of 16. Backward also takes the result's adjoint, and
recomputes the probabilities. The first result is `workspace` elements of scratch memory.
"""

from typing import Any

from pullback.models.kernels import strips
from pullback.native.call_frame import argument, dimensions, only_asks_version, result
from pullback.native.vector import LANES, at, internal, splat


def workspace(size: int, length: int) -> int:
    return 10 * -(-size // LANES) * LANES * (length + LANES)


@internal
def _panels(work: Any, size: int) -> Any:
    """Five zeroed parts of the workspace. The rows that pad a head stay zero."""
    strips.clear(work, 5 * size)
    return work, at(work, size), at(work, 2 * size), at(work, 3 * size), at(work, 4 * size)


@internal
def _layout(frame: Any) -> Any:
    """Key heads, query heads to each, head size as it is and padded, batch and length."""
    shape, key_heads = dimensions(frame, 0), dimensions(frame, 1)[0]
    padded = -(-shape[1] // LANES) * LANES
    return key_heads, shape[0] // key_heads, shape[1], padded, shape[2], shape[3]


@internal
def _gather(frame: Any, start: int, keys: Any, values: Any) -> None:
    """Copy a head's rotated keys and its values. A pitch of T + 16 spreads them over the cache."""
    _, _, size, _, batch, length = _layout(frame)
    pitch, tokens = length + LANES, batch * length
    for t in range(0, length, LANES):
        key, value = at(argument(frame, 1), start + t), at(argument(frame, 2), start + t)
        angles = at(argument(frame, 3), t * size)
        strips.rotate(at(keys, t), pitch, key, tokens, size, angles, (1.0, 1.0))
        strips.copy(at(values, t), pitch, value, tokens, size, splat(frame, 1))


def forward(frame: Any) -> int:
    if only_asks_version(frame):
        return 0
    key_heads, group, size, padded, batch, length = _layout(frame)
    pitch, tokens, scale = length + LANES, batch * length, size**-0.5
    keys, values, query, weights, mixed = _panels(result(frame, 0), padded * pitch)
    for sequence in range(key_heads * batch):
        key_head, first = sequence // batch, sequence % batch * length
        _gather(frame, key_head * size * tokens + first, keys, values)
        for head in range(key_head * group, (key_head + 1) * group):
            for t in range(0, length, LANES):
                here, seen = head * size * tokens + first + t, t + LANES
                given, angles = at(argument(frame, 0), here), at(argument(frame, 3), t * size)
                strips.rotate(query, LANES, given, tokens, size, angles, (scale, scale))
                strips.product(weights, LANES, keys, (1, pitch), query, seen, size, False)
                inverse = strips.causal_weights(weights, seen)
                strips.product(mixed, LANES, values, (pitch, 1), weights, padded, seen, False)
                strips.copy(at(result(frame, 1), here), tokens, mixed, LANES, size, inverse)
    return 0


@internal
def _collect(sums: Any, weights: Any, x: Any, turned: Any, padded: int, seen: int, T: int) -> None:
    """Add weights @ xᵀ to `sums`, which holds a dense strip of T rows for each 16 features."""
    for h in range(0, padded, LANES):
        strips.transpose(turned, LANES, at(x, h * LANES), LANES, LANES, LANES)
        strips.product(at(sums, h * T), LANES, weights, (LANES, 1), turned, seen, LANES, True)


@internal
def _by_feature(target: Any, sums: Any, padded: int, t: int, length: int) -> None:
    """The 16 positions from `t` of what `_collect` summed, as a dense strip."""
    for h in range(0, padded, LANES):
        block = at(sums, h * length + t * LANES)
        strips.transpose(at(target, h * LANES), LANES, block, LANES, LANES, LANES)


def backward(frame: Any) -> int:
    if only_asks_version(frame):
        return 0
    key_heads, group, size, padded, batch, length = _layout(frame)
    pitch, tokens, scale = length + LANES, batch * length, size**-0.5
    work, panel = result(frame, 0), padded * pitch
    keys, values, query, weights, turned = _panels(work, panel)
    d_keys, d_values, d_mixed, d_scores, spare = _panels(at(work, 5 * panel), panel)
    for sequence in range(key_heads * batch):
        key_head, first = sequence // batch, sequence % batch * length
        start = key_head * size * tokens + first
        _gather(frame, start, keys, values)
        strips.clear(d_keys, 2 * panel)
        for head in range(key_head * group, (key_head + 1) * group):
            for t in range(0, length, LANES):
                here, seen = head * size * tokens + first + t, t + LANES
                given, angles = at(argument(frame, 0), here), at(argument(frame, 3), t * size)
                strips.rotate(query, LANES, given, tokens, size, angles, (scale, scale))
                strips.product(weights, LANES, keys, (1, pitch), query, seen, size, False)
                inverse = strips.causal_weights(weights, seen)

                strips.copy(d_mixed, LANES, at(argument(frame, 4), here), tokens, size, inverse)
                strips.product(d_scores, LANES, values, (1, pitch), d_mixed, seen, size, False)
                strips.softmax_adjoint(d_scores, weights, inverse, seen)
                _collect(d_values, weights, d_mixed, turned, padded, seen, length)
                _collect(d_keys, d_scores, query, turned, padded, seen, length)
                strips.product(spare, LANES, keys, (pitch, 1), d_scores, padded, seen, False)
                d_query = at(result(frame, 1), here)
                strips.rotate(d_query, tokens, spare, LANES, size, angles, (scale, -scale))
        for t in range(0, length, LANES):
            d_key, d_value = at(result(frame, 2), start + t), at(result(frame, 3), start + t)
            angles = at(argument(frame, 3), t * size)
            _by_feature(spare, d_keys, padded, t, length)
            strips.rotate(d_key, tokens, spare, LANES, size, angles, (1.0, -1.0))
            _by_feature(spare, d_values, padded, t, length)
            strips.copy(d_value, tokens, spare, LANES, size, splat(frame, 1))
    return 0
