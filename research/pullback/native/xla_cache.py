"""JAX's persistent compilation cache, kept in Pullback's cache folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from pullback.cache import cache_dir, unwritable
from pullback.display.progress import notify_once


@contextmanager
def cached_xla_programs() -> Iterator[None]:
    """Let a second run skip compilation, unless the user has chosen a place for JAX's cache."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    def use(options: dict[str, object]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    if jax.config.values["jax_compilation_cache_dir"] is not None or not (folder := _folder()):
        yield
        return
    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0.1}
    before = {name: jax.config.values[name] for name in ours}
    use(ours)
    try:
        yield
    finally:
        use(before)


def _folder() -> str | None:
    """None if it cannot be written to, of which JAX would warn at every compilation."""
    folder = cache_dir("xla")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        notify_once(unwritable(folder, error))
        return None
    return str(folder)
