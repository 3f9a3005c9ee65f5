"""A model's chat template, rendered as transformers renders it, in Jinja's sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pullback.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = ("special_tokens_map.json", "tokenizer_config.json")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""For a model that has no template of its own."""

_MARK = "\ue000"  # a private-use character, which no template writes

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
    """`tokens` are the special ones that `source` may name, such as `bos_token`."""

    source: str
    tokens: Mapping[str, str]

    @classmethod
    def among(cls, files: Mapping[str, bytes]) -> "ChatTemplate | None":
        """The chat template in the small files of a Hugging Face folder, if they have one."""
        try:
            config: dict[str, Any] = {}
            for name in TOKENIZER_FILES:
                config |= {k: v for k, v in json.loads(files.get(name, b"{}")).items() if v}
            source = files.get(TEMPLATE_FILE, b"").decode() or config.get("chat_template")
            if isinstance(source, list):
                source = {each["name"]: each["template"] for each in source}["default"]
            tokens = {
                key: value["content"] if isinstance(value, dict) else value
                for key, value in config.items()
                if key.endswith("_token") and isinstance(value, str | dict)
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"the model's tokenizer config is damaged: {error!r}") from None
        return cls(str(source), tokens) if source else None

    def render(self, conversation: Conversation, prompt: bool) -> str:
        """The conversation as text. With `prompt`, it ends where the assistant's turn begins."""
        try:
            return self._compiled.render(
                self.tokens,
                messages=conversation.messages,
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"the model's chat template fails on {conversation.where}: {error}"
            ) from None

    def end_of_turn(self) -> str:
        """The first word that the template writes after a reply, if any."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.render(Conversation(turns), prompt=False).partition(_MARK)[2]
        return next(iter(after.split()), "")

    def examples(self, conversation: Conversation) -> list[Example]:
        """Texts that hold each reply once, after just what the model will see in generation.

        That is one text, unless the template rewrites earlier turns, as Qwen 3's does.
        """
        examples: list[Example] = []
        for at in reversed(conversation.replies()):
            earlier, turns = conversation.messages[:at], conversation.messages[: at + 1]
            prompt = self.render(conversation._replace(messages=earlier), prompt=True)
            text = self.render(conversation._replace(messages=turns), prompt=False)
            start = len(prompt)
            while not text.startswith(prompt[:start]):  # a prompt may open the reply, as by <think>
                start -= 1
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

    @cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        now = datetime.datetime.now().strftime
        return sandbox.from_string(self.source, {"raise_exception": _refuse, "strftime_now": now})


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
