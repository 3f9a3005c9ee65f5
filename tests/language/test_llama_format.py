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


@pytest.mark.peer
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
