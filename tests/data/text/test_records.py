"""JSON Lines of texts and conversations, and chat templates."""

import gzip
import json

import numpy as np
import pytest

from pullback import InputError
from pullback.data.text.chat import CHATML, ChatTemplate, Conversation, with_tools_template
from pullback.data.text.conversations import ConversationFile
from pullback.data.text.corpus import read_corpus
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.data.text.tokens import TokenFile
from pullback.train.batches import Request, Share

SHORT = ChatTemplate(
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}",
    {"eos_token": ";"},
)


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


@pytest.fixture
def corpus_of(tmp_path):
    def read(*records):
        lines = (r if isinstance(r, str) else json.dumps(r, ensure_ascii=False) for r in records)
        (tmp_path / "data.jsonl").write_text("\n".join(lines), encoding="utf-8")
        return read_corpus(tmp_path / "data.jsonl")

    return read


def learnt(windows):
    """Each row's text, and the part of it that has a loss."""
    batch = windows.load(np.arange(len(windows)), None)
    assert batch["weights"].mean() == pytest.approx(1)
    rows = zip(batch["tokens"].astype("u1"), batch["weights"] > 0, strict=True)
    return [(bytes(row).decode().rstrip(";"), bytes(row[1:][on]).decode()) for row, on in rows]


def test_a_system_prompt_and_tools_may_stand_beside_the_turns(corpus_of):
    tools = [{"name": "add"}]
    record = {"conversations": turns("q", "a"), "system": "s", "tools": json.dumps(tools)}
    [read] = corpus_of(record).records()
    assert read[:2] == ([{"role": "system", "content": "s"}, *turns("q", "a")], tools)
    with pytest.raises(InputError, match='"tools" must be a list'):
        corpus_of(record | {"tools": "add"})


def test_replies_weigh_the_same_on_any_number_of_processes(corpus_of):
    corpus = corpus_of(*({"messages": turns("q", "a" * size)} for size in (1, 9)))
    windows = ConversationFile(corpus, byte_tokenizer(), SHORT).windows(0, 2, 20)
    shares = [Share(2, rank, 2).load(windows, Request(np.arange(2), 0)) for rank in (0, 1)]
    sums = [share.arrays["weights"].mean() / 2 for share in shares]
    assert sums == pytest.approx([2 / 12, 10 / 12])


def test_documents_are_their_text_and_an_end(corpus_of, tmp_path):
    corpus = corpus_of({"text": "a\u2028é", "id": 1}, "", {"text": ""}, '"b\\nc"')
    for end, wanted in (None, "a\u2028é\n\nb\nc\n\n"), (0, "a\u2028é\0b\nc\0"):
        tokens = TokenFile(corpus, byte_tokenizer(), end)
        assert bytes(tokens.read(np.arange(len(tokens))).tolist()).decode() == wanted
    assert corpus.count == 2 and "line 3" in corpus.notes[0]
    (tmp_path / "data.jsonl").write_text('{"text":"a\\u2028\\u00e9"}\r\n', encoding="utf-16")
    (tmp_path / "more.jsonl.gz").write_bytes(gzip.compress(b'{"text": "b\\nc"}'))
    (tmp_path / "README.md").write_text("About")
    assert read_corpus(tmp_path).digest == corpus.digest


def test_only_replies_have_a_loss_and_no_row_mixes_conversations(corpus_of):
    shared = [{"from": "human", "value": "q"}, {"from": "gpt", "value": [{"text": "r"}]}]
    unlearnt = turns("1", "2", "3", "4")
    unlearnt[1]["weight"] = 0
    corpus = corpus_of(
        {"messages": turns("é", "ü", "c", "d", "unanswered")},
        {"messages": turns("alone")},
        {"conversations": shared},
        {"messages": unlearnt},
        {"prompt": turns("5", "6", "7"), "completion": "8"},
        {"prompt": "p", "completion": "x"},
    )
    training, validation = ConversationFile(corpus, byte_tokenizer(), SHORT).split(20, 0.2, 99)
    assert learnt(training) == [
        ("u:é;a:ü;u:c;a:d", "ü;d;"),
        ("u:q;a:r", "r;"),
        ("u:1;a:2;u:3;a:4", "4;"),
        ("u:5;a:6;u:7;a:8", "8;"),
    ]
    assert learnt(validation) == [("u:p;a:x", "x;")]
    assert training.load(np.array([1, 2]), 5)["weights"].mean() == pytest.approx(1)
    unlearnt[1]["weight"] = 0.5
    with pytest.raises(InputError, match='turn 2 may have a "weight" of 0 or 1'):
        corpus_of({"messages": unlearnt})


def test_a_long_conversation_loses_no_reply(corpus_of):
    corpus = corpus_of({"messages": turns("a long question", "0123456789")})
    windows = ConversationFile(corpus, byte_tokenizer(), SHORT).windows(0, 1, 8)
    assert [reply for _, reply in learnt(windows)] == ["3456789;", "012"]
    assert "longer than the window" in windows.notes()[0]


def test_a_template_that_rewrites_earlier_turns_gives_a_text_for_each_reply():
    source = SHORT.source.replace("m.content", "m.content if loop.last else m.content[-1]")
    examples = ChatTemplate(source, SHORT.tokens).examples(
        Conversation(turns("1", "hm2", "3", "h4"))
    )
    assert examples == [("u:1;a:2;u:3;a:h4;", [(14, 17)]), ("u:1;a:hm2;", [(6, 10)])]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"text": "a"}, '{"text": "b'], "line 2, column 10 is not JSON"),
        ([{"body": "a"}], "line 1 must be an object .* It has 'body'"),
        (['{"text": "\\ud83d"}'], "line 1 has half a surrogate"),
        ([{"text": "a"}, {"messages": turns("a", "b")}], "line 1 is a text, but .* line 2"),
        ([{"messages": [{"role": "bot", "content": "a"}]}], "turn 1 needs a .role.* not 'bot'"),
        ([{"messages": turns("a", [{"image": "x"}])}], "turn 2 needs text"),
        ([{"messages": turns("a")}], "has no reply"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(corpus_of, records, message):
    with pytest.raises(InputError, match=message):
        corpus_of(*records)


@pytest.mark.parametrize("reply", ["<think>hm</think>4", "hm</think>4"])
def test_reasoning_that_a_template_drops_is_learned_in_the_reply_and_not_seen_later(reply):
    source = SHORT.source.replace("m.content", "m.content.split('</think>')[-1]")
    template = ChatTemplate(source.replace("%}a:", "%}a:<think>"), SHORT.tokens)
    assert template.examples(Conversation(turns("1", reply, "2", reply))) == [
        ("u:1;a:4;u:2;a:<think>hm</think>4;", [(21, 33)]),
        ("u:1;a:<think>hm</think>4;", [(13, 25)]),
    ]


def test_a_header_that_a_template_always_appends_is_no_part_of_a_reply():
    template = ChatTemplate(SHORT.source.replace("add_generation_prompt", "true"), SHORT.tokens)
    examples = template.examples(Conversation(turns("1", "2", "3", "4")))
    assert examples == [("u:1;a:2;u:3;a:4;", [(14, 16), (6, 8)])] and template.end_of_turn() == ";"


def test_a_conversation_with_tools_gets_the_template_named_for_them():
    files = with_tools_template({"chat_template.jinja": b"plain"}, "{{ tools[0] }}")
    template = ChatTemplate.among(files)
    assert template.render(Conversation(turns("a")), prompt=True) == "plain"
    assert template.render(Conversation(turns("a"), ["saw"]), prompt=True) == "saw"
    with pytest.raises(InputError, match='tool_use, but no "default"'):
        ChatTemplate.among(with_tools_template({}, "x"))


def test_a_template_has_its_special_tokens_and_transformers_filters():
    source = "{{ bos_token }}{% generation %}{{ messages[0] | tojson }}{% endgeneration %}"
    config = {
        "bos_token": {"content": "<s>"},
        "chat_template": [{"name": "default", "template": source}],
    }
    template = ChatTemplate.among({"tokenizer_config.json": json.dumps(config).encode()})
    text = template.render(Conversation(turns("<é>")), prompt=False)
    assert text == '<s>{"role": "user", "content": "<é>"}'
    assert ChatTemplate(CHATML, {}).end_of_turn() == "<|im_end|>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "fails on the conversation"),
    ],
)
def test_a_template_is_sandboxed_and_its_failure_is_reported(source, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(source, {}).render(Conversation(turns("a")), prompt=True)
