"""A Llama-style decoder in pure functions.

`model.py` is the model, written once over `operations.py`. `reference.py`, `fast.py`, `gpu.py` and
`decoding.py` implement those operations.

Axis suffixes: B batch, T query position, S key position, N all B x T tokens, D width, F
feed-forward width, V vocabulary, K key-value heads, G query heads to each of those, H head size.
"""
