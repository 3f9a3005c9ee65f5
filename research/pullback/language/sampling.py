"""The options of generation, and its stop strings. Importing this does not import JAX."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field, field_validator

from pullback.settings import Section


class Sampling(Section):
    """A temperature of 0 is greedy. Top-k applies first, then top-p to what it leaves."""

    tokens: int = Field(200, ge=0)
    temperature: float = Field(0.8, ge=0)
    top_k: int | None = Field(None, ge=1)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value or ()


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string to end. What may begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [(held.find(s) + len(s), held.find(s)) for s in stops if s in held]:
            held = held[: min(found)[1]]
            break
        begun = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stops))
        if clear := next(begun, len(held)):
            yield held[:clear]
            held = held[clear:]
    if held:
        yield held
