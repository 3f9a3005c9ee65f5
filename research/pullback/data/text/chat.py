"""A model's chat template, rendered as transformers renders it, in Jinja's sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pullback.display.progress import notify_once
from pullback.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"
TOOLS_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = ("special_tokens_map.json", "tokenizer_config.json")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""For a model that has no template of its own."""

_MARK = "\ue000"  # a private-use character, which no template writes
_PROBE = ({"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK})

Message = Mapping[str, Any]


class Conversation(NamedTuple):
    """Turns and the tools on offer. `where` is its file and line, for error messages."""

    messages: Sequence[Message]
    tools: Any = None
    where: str = "the conversation"

    def replies(self) -> list[int]:
        """The places of the assistant's turns that answer something and have no `weight` of 0."""
        turns = list(enumerate(self.messages))[1:]
        return [at for at, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]


class Example(NamedTuple):
    """A text, and the spans of characters in it that the assistant wrote."""

    text: str
    spans: list[tuple[int, int]]


@dataclass(frozen=True)
class ChatTemplate:
    """`tokens` are the special ones that `source` may name, such as `bos_token`.

    `with_tools` is the template named "tool_use", which takes the conversations that have tools.
    """

    source: str
    tokens: Mapping[str, str]
    with_tools: str | None = None

    @classmethod
    def among(cls, files: Mapping[str, bytes]) -> "ChatTemplate | None":
        """The chat template in the small files of a Hugging Face folder, if they have one."""
        try:
            config: dict[str, Any] = {}
            for name in TOKENIZER_FILES:
                config |= {k: v for k, v in json.loads(files.get(name, b"{}")).items() if v}
            source = files.get(TEMPLATE_FILE, b"").decode() or config.get("chat_template")
            if isinstance(source, list):
                source = {each["name"]: each["template"] for each in source}
            named = source if isinstance(source, dict) else {"default": source}
            tokens = {
                key: value["content"] if isinstance(value, dict) else value
                for key, value in config.items()
                if key.endswith("_token") and isinstance(value, str | dict)
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"the model's tokenizer config is damaged: {error!r}") from None
        if "default" not in named:
            raise InputError(f'the model has chat templates {", ".join(named)}, but no "default"')
        return cls(str(named["default"]), tokens, named.get("tool_use")) if source else None

    def render(self, conversation: Conversation, prompt: bool) -> str:
        """The conversation as text. With `prompt`, it ends where the assistant's turn begins."""
        text = "".join(self._pieces(conversation, prompt))
        return text if prompt else text.removesuffix(self._header)

    def end_of_turn(self) -> str:
        """The first word that the template writes after a reply, if any."""
        after = self.render(Conversation(_PROBE), prompt=False).partition(_MARK)[2]
        return next(iter(after.split()), "")

    def examples(self, conversation: Conversation) -> list[Example]:
        """Texts that hold each reply once, after just what the model will see in generation.

        That is one text, unless the template rewrites earlier turns, as Qwen 3's does.
        """
        examples: list[Example] = []
        for at in reversed(conversation.replies()):
            earlier, turns = conversation.messages[:at], conversation.messages[: at + 1]
            prompt = self.render(conversation._replace(messages=earlier), prompt=True)
            text = self._with_whole_reply(conversation._replace(messages=turns), prompt)
            start = _common(prompt, text)  # a prompt may open the reply, as by <think>
            asked = earlier[-1]["content"].strip()
            if asked in prompt and asked not in prompt[:start]:
                raise InputError(
                    f"{conversation.where}: the model's chat template rewrites a prompt once it "
                    "is answered, so the reply cannot be told apart from it"
                )
            if not (examples and examples[-1].text.startswith(text)):
                examples.append(Example(text, []))
            examples[-1].spans.append((start, len(text)))
        return examples

    def _with_whole_reply(self, conversation: Conversation, prompt: str) -> str:
        """The text up to the last reply, with whatever the template cuts from that put back.

        DeepSeek-R1's is meant for past turns, and drops the reasoning that the model must write.
        """
        *earlier, reply = conversation.messages
        text, content = self.render(conversation, prompt=False), reply["content"].strip()
        for key in ("reasoning_content", "reasoning", "thinking"):
            if isinstance(reply.get(key), str) and reply[key].strip() not in text:
                notify_once(f'The chat template drops a reply\'s "{key}", so that is not learned.')
        if content in text[_common(prompt, text) :]:
            return text
        marked = conversation._replace(messages=[*earlier, {**reply, "content": _MARK}])
        head, found, tail = self.render(marked, prompt=False).partition(_MARK)
        written = text.removeprefix(head).removesuffix(tail).strip()
        if not found or written == content or written not in content:
            return text
        opening = prompt.removeprefix(head).strip()
        if opening and content.startswith(opening):
            return prompt + content.removeprefix(opening).lstrip() + tail
        return (prompt if opening == "<think>" else head) + content + tail

    @cached_property
    def _header(self) -> str:
        """The next reply's header, if the template appends that unasked, as Llama 3's first did."""

        def after_reply(*turns: Message) -> list[str]:
            pieces = self._pieces(Conversation(turns), prompt=False)
            return pieces[next(at for at, piece in enumerate(pieces) if _MARK in piece) + 1 :]

        with suppress(InputError, StopIteration):  # the template has no use for such turns
            last, inner = after_reply(*_PROBE), after_reply(*_PROBE, _PROBE[0])
            header = "".join(last[_common(last, inner) :])
            if header.strip() and self.render(Conversation(_PROBE[:1]), True).endswith(header):
                return header
        return ""

    def _pieces(self, conversation: Conversation, prompt: bool) -> list[str]:
        source = self.source if conversation.tools is None else self.with_tools or self.source
        try:
            pieces = _compiled(source).generate(
                self.tokens,
                messages=list(conversation.messages),
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=prompt,
            )
            return list(pieces)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"the model's chat template fails on {conversation.where}: {error}"
            ) from None


def with_tools_template(files: Mapping[str, bytes], source: str) -> dict[str, bytes]:
    """`files` with a "tool_use" template, in the form of transformers that needs no folder."""
    default, name = ChatTemplate.among(files), TOKENIZER_FILES[-1]
    named = {"tool_use": source} | ({"default": default.source} if default else {})
    config = json.loads(files.get(name, b"{}"))
    config["chat_template"] = [{"name": key, "template": text} for key, text in named.items()]
    others = {key: content for key, content in files.items() if key != TEMPLATE_FILE}
    return others | {name: json.dumps(config, indent=2).encode()}


def _common(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the beginning that they share."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(at for at in range(length) if first[at] != second[at])


@cache
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    now = datetime.datetime.now().strftime
    return sandbox.from_string(source, {"raise_exception": _refuse, "strftime_now": now})


class _Generation(Extension):
    """transformers' `{% generation %}` block, which renders as its contents."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
