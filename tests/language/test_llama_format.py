import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pullback as pb
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.language.model import LanguageModel
from pullback.models.transformer.shape import Shape, init

SIZES = {"n_layer": 1, "n_head": 2, "n_embd": 8, "ffn_dim": 8, "init_std": 0.5}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WAYS_TO_STORE = {
    "own head": lambda t: t,
    "both alike": lambda t: t | {HEAD: t[EMBEDDING]},
    "head alone": lambda t: {HEAD if k == EMBEDDING else k: v for k, v in t.items()},
    "no prefix": lambda t: {k.removeprefix("model."): v for k, v in t.items()},
}


def model_of(shape, **more):
    return LanguageModel(shape, byte_tokenizer(), lambda: init(shape, 0) | more)


@pytest.fixture(params=WAYS_TO_STORE)
def said_to_be_tied(request, tmp_path):
    model = model_of(Shape(**SIZES, tie_embeddings=request.param != "own head"))
    folder = model.export(tmp_path / "llama")
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    save_file(WAYS_TO_STORE[request.param](load_file(weights)), weights, {"format": "pt"})
    return model, folder


def test_the_stored_tensors_decide_whether_the_head_is_tied(said_to_be_tied, capsys):
    model, folder = said_to_be_tied
    opened = pb.language_model(folder)
    assert opened.shape.tie_embeddings == model.shape.tie_embeddings
    assert ("is ignored" in capsys.readouterr().err) != model.shape.tie_embeddings
    np.testing.assert_equal(opened.read_weights(), model.read_weights())


@pytest.mark.peer("transformers")
def test_transformers_ties_alike(said_to_be_tied):
    import torch
    from transformers import AutoModelForCausalLM

    _, folder = said_to_be_tied
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 6, 7]])).logits[0]
    np.testing.assert_allclose(pb.language_model(folder).logits([5, 6, 7]), theirs, atol=1e-4)


class Variant(Shape):
    softcap: float = 0.0


def test_an_export_refuses_what_the_format_cannot_hold(tmp_path, capsys):
    with pytest.raises(pb.InputError, match=r"no key for model\.softcap = 30"):
        model_of(Variant(**SIZES, softcap=30)).export(tmp_path / "a")
    with pytest.raises(pb.InputError, match=r"no place for the tensor layers\.0\.ffn\.bias"):
        model_of(Shape(**SIZES), **{"layers.0.ffn.bias": np.ones(8)}).export(tmp_path / "a")
    assert not list(tmp_path.iterdir())
    model_of(Shape(**SIZES, dropout=0.1)).export(tmp_path / "plain")
    assert not capsys.readouterr().err
    model_of(Variant(**SIZES)).export(tmp_path / "a")
    assert "leaves out model.softcap" in capsys.readouterr().err


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3, "head_dim": 16},
    "qwen2": {"qkv_bias": True, "n_kv_head": 1},
    "qwen3": {"qk_norm": True, "head_dim": 6},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_survives_an_export(family, tmp_path):
    model = model_of(Shape(**SIZES | {"n_kv_head": 2} | FAMILIES[family]))
    folder = model.export(tmp_path / "out")
    kind = "llama" if family == "qwen2" else family  # since it lacks Qwen's tokenizer
    assert json.loads((folder / "config.json").read_text())["model_type"] == kind
    assert pb.language_model(folder).shape == model.shape
    np.testing.assert_equal(pb.language_model(folder).read_weights(), model.read_weights())


def test_llama_3_slows_only_the_slow_rotations():
    plain, scaled = (Shape(head_dim=16, rope_scaling=s).rope_frequencies for s in (None, LLAMA3))
    share = (32 * plain[1] / (2 * np.pi) - 1) / 3
    np.testing.assert_allclose(scaled / plain, [1, share + (1 - share) / 8, *[1 / 8] * 6])


@pytest.mark.peer("transformers")
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
        ("qwen2", {"sliding_window": 4, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 24}),
    ],
)
def test_each_family_agrees_with_transformers_both_ways(family, keys, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes, **heads, **keys)
    )
    for tensor in theirs.parameters():
        torch.nn.init.normal_(tensor, float(tensor.ndim == 1), 0.3)
    theirs.save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "tokenizer.json").write_text(byte_tokenizer().definition)
    ours, ids = pb.language_model(tmp_path / "in"), torch.randint(256, (1, 70))
    with torch.no_grad():
        wanted = theirs(ids).logits[0]
        greedy = theirs.generate(ids, max_new_tokens=8, do_sample=False)[0, 70:].tolist()
        again = AutoModelForCausalLM.from_pretrained(ours.export(tmp_path / "out"))(ids).logits[0]
    for got in again, ours.logits(ids[0].tolist()), ours.logits(ids[0].tolist(), fast=False):
        np.testing.assert_allclose(got, wanted, atol=2e-4)
    assert list(ours.generate_ids(ids[0].tolist(), tokens=8, temperature=0)) == greedy
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("é 12") == [*"é 12".encode()]
