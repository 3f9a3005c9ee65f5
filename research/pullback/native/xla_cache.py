"""JAX's persistent compilation cache, kept in Pullback's cache folder and proof against damage."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pullback.atomic import write_bytes
from pullback.cache import cache_dir, checksum, intact, unwritable
from pullback.display.progress import notify_once


@contextmanager
def cached_xla_programs() -> Iterator[None]:
    """Let a second run skip compilation, unless the user has chosen a place for JAX's cache."""
    import jax
    from jax._src import compilation_cache

    def use(options: dict[str, object]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(folder := cache_dir("xla")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: jax.config.values[name] for name in ours}
    use(ours)
    compilation_cache._cache = XlaPrograms(folder)  # type: ignore[assignment]
    try:
        yield
    finally:
        use(before)


class XlaPrograms:
    """JAX's `CacheInterface`. Its own writes in place, and never replaces a damaged entry."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        try:
            return intact((self._path / f"{key}-cache").read_bytes())
        except OSError:
            return None

    def put(self, key: str, value: bytes) -> None:
        try:
            write_bytes(self._path / f"{key}-cache", value + checksum([value]))
        except OSError as error:
            notify_once(unwritable(self._path, error))
