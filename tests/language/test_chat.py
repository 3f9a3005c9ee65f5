"""Training on conversations, chatting, and scoring any source."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import pullback as pb
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.language.model import LanguageModel
from pullback.models.transformer.shape import Shape, init

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_conversations(path, conversations):
    roles = ("user", "assistant")
    records = [
        [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
        for texts in conversations
    ]
    path.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in records))
    return records


@pytest.mark.slow
def test_a_model_learns_the_replies_and_not_the_questions(tmp_path, cli):
    rng, data = np.random.default_rng(0), tmp_path / "chat.jsonl"
    write_conversations(data, [(str(rng.integers(10 ** (1 + i % 5))), "yes") for i in range(40)])
    keys = {"model.n_layer": 1, "model.n_embd": 32, "model.ffn_dim": 64, "model.block_size": 72}
    keys |= {"data.path": data, "train.steps": 200, "train.lr": 0.01, "train.batch_size": 4}
    run = pb.run("transformer", keys | {"sample.tokens": 0}, out=tmp_path / "run")
    assert run.results["validation_loss"] < 0.05  # the random digits would cost three times that
    assert run.evaluate().values["loss"] == pytest.approx(run.results["validation_loss"], rel=1e-3)
    folder = run.export(tmp_path / "exported")
    assert cli("generate", folder, "--chat", "--prompt", "7", "--greedy").stdout == "yes\n"
    scored = json.loads(cli("evaluate", folder, "--data", data, "--json").stdout)
    assert scored["tokens"] == 40 * len("yes<|im_end|>\n") and scored["loss"] < 0.05


def test_what_needs_data_or_a_template_says_so(tmp_path, cli):
    shape = Shape(n_layer=1, n_head=1, n_embd=8, ffn_dim=8, init_std=1)
    model = LanguageModel(shape, byte_tokenizer(), lambda: init(shape, 0))
    folder, text = model.export(tmp_path / "plain"), tmp_path / "text.txt"
    assert "no chat template" in cli("generate", folder, "--chat").stderr
    assert "name a text with --data" in cli("evaluate", folder).stderr
    text.write_text("To be, or not")
    assert "context, 64" in cli("evaluate", folder, "--data", text, "--window", 65).stderr
    ids = np.array([list(text.read_bytes())], np.int32)
    scored = json.loads(cli("evaluate", folder, "--data", text, "--json").stdout)
    assert scored["loss"] == pytest.approx(model.token_losses(ids[:, :-1], ids[:, 1:]).mean())


@pytest.mark.peer("transformers")
def test_a_published_model_chats_and_scores_replies_as_in_transformers(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        theirs = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be fetched: {error}")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ours = pb.language_model(Path(hf_hub_download(SMOL, "config.json")).parent)  # the same files

    def ids_of(turns, prompt):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=prompt)["input_ids"]

    texts = ("What is the capital of France?", "Paris 🥐.", "And of Italy?", "Rome, of course.")
    [turns] = write_conversations(tmp_path / "chat.jsonl", [texts])
    prompt, ids = ids_of(turns[:3], True), torch.tensor([ids_of(turns, False)])
    labels = torch.full_like(ids, -100)
    for at in 1, 3:
        span = slice(len(ids_of(turns[:at], True)), len(ids_of(turns[: at + 1], False)))
        labels[:, span] = ids[:, span]
    with torch.no_grad():
        loss = theirs(ids, labels=labels).loss.item()
        reply = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    wanted = tokenizer.decode(reply[0, len(prompt) :], skip_special_tokens=True)
    assert ours.chat(turns[:3], tokens=12, temperature=0) == wanted
    assert ours.evaluate(tmp_path / "chat.jsonl").values["loss"] == pytest.approx(loss, rel=1e-4)
