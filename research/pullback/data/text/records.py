"""JSON Lines: on each line a text or a conversation, in the forms that data sets come in."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pullback.data.text.chat import Conversation, Message
from pullback.errors import InputError

Record = str | Conversation

_SUFFIXES = (".jsonl", ".ndjson")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def parse(path: Path, blocks: Iterable[str]) -> Iterator[tuple[str, Record]]:
    """Each record of a file's text, after its place. Blank lines are skipped."""
    for number, line in enumerate(_lines(blocks), 1):
        where = f"{path}, line {number:,}"
        if not line.strip():
            continue
        try:
            value = json.loads(line)
            if "\\u" in line:
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where}, column {error.colno:,} is not JSON: {error.msg}. "
                "Each line must be one whole record"
            ) from None
        except UnicodeEncodeError:
            raise InputError(f"{where} has half a surrogate pair, which is not Unicode") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} cannot be read: {error}") from None
        yield where, _record(value, where)


def checked_messages(turns: Any, where: str) -> list[Message]:
    """Turns that each have a known `role`, and text as their `content`."""
    if not isinstance(turns, list | tuple) or not turns:
        raise InputError(f"{where}: the messages must be a list of turns")
    messages: list[Message] = []
    for number, given in enumerate(turns, 1):
        items = given.items() if isinstance(given, Mapping) else ()
        turn: dict[Any, Any] = {_SHAREGPT_KEYS.get(k, k): v for k, v in items if v is not None}
        role = _ROLES.get(str(turn.get("role")).strip().lower())
        if role is None:
            raise InputError(
                f'{where}: turn {number} needs a "role" of system, user, assistant or tool, '
                f"not {turn.get('role')!r}"
            )
        content = turn.get("content", "" if "tool_calls" in turn else None)
        parts = content if isinstance(content, list) else [{"text": content}]
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else None for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f'{where}: turn {number} needs text as its "content"')
        if turn.get("weight", 1) not in (0, 1):
            raise InputError(f'{where}: turn {number} may have a "weight" of 0 or 1 only')
        messages.append({**turn, "role": role, "content": "".join(texts)})
    return messages


def _record(value: Any, where: str) -> Record:
    if isinstance(value, str):
        return value
    fields = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    turns = fields.get("messages", fields.get("conversations"))
    if turns is None and {"prompt", "completion"} <= fields.keys():
        prompt, completion = (
            part if isinstance(part, list) else [{"role": role, "content": part}]
            for role, part in (("user", fields["prompt"]), ("assistant", fields["completion"]))
        )
        turns = [  # a reply within the prompt is only context
            {**turn, "weight": 0} if turn["role"] == "assistant" else turn
            for turn in checked_messages(prompt, where)
        ] + completion
    if turns is not None:
        messages = checked_messages(turns, where)
        if fields.get("system") and messages[0]["role"] != "system":  # as ShareGPT's form has it
            messages[:0] = checked_messages(
                [{"role": "system", "content": fields["system"]}], where
            )
        return Conversation(messages, _tools(fields.get("tools"), where), where)
    if isinstance(text := fields.get("text"), str):
        return text
    found = f". It has {', '.join(map(repr, list(fields)[:8]))}" if fields else ""
    raise InputError(
        f'{where} must be an object with a string as "text", with "messages", or with "prompt" and '
        f'"completion"{found}'
    )


def _tools(given: Any, where: str) -> list[Any] | None:
    """Data sets often store the list as a string of JSON, which a template would spell out."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = json.loads(given.strip() or "null")
    if given is None or (isinstance(given, list) and all(isinstance(x, dict) for x in given)):
        return given
    raise InputError(f'{where}: "tools" must be a list of objects, one for each tool')


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    """Only "\\n" ends a line: a JSON string may hold Unicode's other separators."""
    held: list[str] = []
    for block in blocks:
        *ended, rest = block.split("\n")
        for line in ended:
            yield "".join([*held, line])
            held = []
        held.append(rest)
    yield "".join(held)
