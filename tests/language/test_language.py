import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pullback as pb
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.language import generation
from pullback.language.model import LanguageModel
from pullback.language.sampling import Sampling, choose
from pullback.models.transformer.shape import Shape, init

SHAPE = Shape(
    n_layer=2,
    n_head=4,
    n_kv_head=2,
    n_embd=16,
    ffn_dim=8,
    block_size=16,
    tie_embeddings=False,
    init_std=0.5,
)


@pytest.fixture(scope="module")
def model():
    return LanguageModel(SHAPE, byte_tokenizer(), lambda: init(SHAPE, 0))


@pytest.fixture
def exported(model, tmp_path):
    return model.export(tmp_path / "llama")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def uncached(model, tokens):
    """The reference's logits after `tokens`, always from one compiled length."""
    return model.logits(tokens + [0] * (16 - len(tokens)), fast=False)[len(tokens) - 1]


@pytest.mark.parametrize("prompt", [1, 5, 20])
def test_cached_logits_equal_uncached_ones_also_past_the_context(model, prompt):
    tokens = np.random.default_rng(prompt).integers(256, size=30).tolist()
    decoder = generation.Decoder(model.params, SHAPE, tokens[:prompt], 30)
    for end in range(prompt, 30):
        np.testing.assert_allclose(decoder.logits, uncached(model, tokens[:end][-16:]), atol=1e-4)
        decoder.append(tokens[end])


def test_a_long_context_slides_in_hops(model, monkeypatch):
    monkeypatch.setattr(generation, "_LONGEST_EXACT_WINDOW", 8)
    tokens = list(range(23))
    decoder = generation.Decoder(model.params, SHAPE, tokens[:16], 23)
    for end, seen in zip(range(17, 24), [14, 15, 16, 14, 15, 16, 14], strict=True):
        decoder.append(tokens[end - 1])
        np.testing.assert_allclose(decoder.logits, uncached(model, tokens[:end][-seen:]), atol=1e-4)


def test_generation_is_seeded_and_streams_what_it_returns(model):
    options = {"prompt": "世界 🙂", "tokens": 40, "temperature": 2.0}
    text = model.generate(**options)
    assert text == "".join(model.stream(**options)) != model.generate(**options, seed=1)
    assert text == model.tokenizer.decode(list(model.generate_ids(**options)))
    assert len(list(model.generate_ids("", tokens=7))) == 7 and model.generate(tokens=0) == ""


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(keys, weights):
    rng, sampling, p = np.random.default_rng(0), Sampling(**keys), np.divide(weights, sum(weights))
    draws = [choose(np.log([0.1, 0.4, 0.2, 0.3]), sampling, rng) for _ in range(2000)]
    assert (
        abs(np.bincount(draws, minlength=4) / 2000 - p) <= 4 * np.sqrt(p * (1 - p) / 2000)
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top_p": 0}, "top_p"), ({"temprature": 1}, "temperature"), ({"prompt": [256]}, "outside")],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(pb.InputError, match=message):
        model.generate(**options)


def test_an_export_opens_as_the_same_model_and_is_never_overwritten(model, exported):
    again = pb.language_model(exported)
    assert again.shape == SHAPE and again.generate("a", tokens=9) == model.generate("a", tokens=9)
    with pytest.raises(pb.InputError, match="already exists"):
        model.export(exported)


def test_generation_stops_at_a_published_end_token(model, exported):
    free = list(model.generate_ids("a", tokens=6, temperature=0))
    edit_config(exported, eos_token_id=[free[3]])
    stopped = list(pb.language_model(exported).generate_ids("a", tokens=6, temperature=0))
    assert stopped == free[: free.index(free[3])]


def test_sharded_bfloat16_weights_are_read(model, exported):
    tensors = load_file(exported / "model.safetensors")
    (exported / "model.safetensors").unlink()
    homes = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for home in set(homes.values()):
        shard = {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items() if homes[k] == home}
        save_file(shard, exported / home)
    (exported / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for name, value in pb.language_model(exported).params.items():
        np.testing.assert_allclose(value, model.params[name], rtol=2**-8)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "gpt2"),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("sliding_window", 8),
        ("layer_types", ["sliding_attention"]),
        ("rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("rope_parameters", {"rope_type": "yarn", "rope_theta": 1e4}),
    ],
)
def test_an_unsupported_option_is_refused_by_name(exported, key, value):
    edit_config(exported, **{key: value})
    with pytest.raises(pb.InputError, match=f"config.json: {key} = .* is not supported"):
        pb.language_model(exported)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1"),
        ({"intermediate_size": 9}, r"mlp\.\w+\.weight has shape"),
        ({"vocab_size": 100}, "the tokenizer has 256 tokens"),
        ({}, r"model\.safetensors is truncated"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(exported, keys, message):
    edit_config(exported, **keys)
    if not keys:
        (exported / "model.safetensors").write_bytes(
            (exported / "model.safetensors").read_bytes()[:-9]
        )
    with pytest.raises(pb.InputError, match=message):
        pb.language_model(exported).generate()


@pytest.mark.peer
def test_transformers_loads_an_export_and_agrees(model, exported):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(exported)("a 世界\n")["input_ids"]
    assert ids == model.tokenizer.encode("a 世界\n")
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(exported)(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(model.logits(ids), theirs, atol=1e-4)
