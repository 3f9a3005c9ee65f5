import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pullback as pb
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.language import generation
from pullback.language.choice import choose, rule_of
from pullback.language.model import LanguageModel, on_device
from pullback.language.sampling import Sampling, until
from pullback.models.transformer import decoding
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


def greedy(model, prompts, tokens):
    steps = generation.generate(
        model.params, SHAPE, prompts, Sampling(tokens=tokens, temperature=0)
    )
    return np.transpose(list(steps)).tolist()


@pytest.mark.slow
def test_a_ragged_batch_follows_the_uncached_logits_also_past_the_context(model):
    prompts = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (1, 9, 20)]
    for batch in prompts[:2], prompts[1:]:
        for prompt, made in zip(batch, greedy(model, batch, 12), strict=True):
            assert made == [uncached(model, (prompt + made[:n])[-16:]).argmax() for n in range(12)]


@pytest.mark.slow
def test_a_long_context_slides_in_hops_for_each_row_apart(model, monkeypatch):
    monkeypatch.setattr(generation, "_LONGEST_EXACT_WINDOW", 8)
    prompts = [list(range(16)), list(range(12))]
    windows = [[16, 14, 15, 16, 14, 15, 16, 14], [12, 13, 14, 15, 16, 14, 15, 16]]
    for prompt, made, own in zip(prompts, greedy(model, prompts, 8), windows, strict=True):
        texts = [(prompt + made[:n])[-seen:] for n, seen in enumerate(own)]
        assert made == [uncached(model, text).argmax() for text in texts]


@pytest.mark.slow
def test_one_compilation_serves_every_prompt_length_and_token_count():
    shape = SHAPE.model_copy(update={"block_size": 700, "n_layer": 1})
    model = LanguageModel(shape, byte_tokenizer(), lambda: init(shape, 0))
    text, programs = (
        np.random.default_rng(0).integers(256, size=700).tolist(),
        generation._compiled(),
    )
    before = [each._cache_size() for each in programs]
    for lengths, tokens in [((1, 64), 3), ((65, 250), 12), ((600, 256), 70)]:
        prompts, sampling = [text[:n] for n in lengths], Sampling(tokens=tokens, temperature=0)
        made = np.transpose(list(generation.generate(model.params, shape, prompts, sampling)))
        for prompt, own in zip(prompts, made.tolist(), strict=True):
            logits = model.logits((prompt + own + text)[:700], fast=False)
            assert own == logits[len(prompt) - 1 :][:tokens].argmax(1).tolist()
    assert [each._cache_size() - 1 for each in programs] == before


def test_a_bfloat16_prefill_multiplies_the_weights_in_bfloat16():
    params = on_device(init(SHAPE, 0), "bfloat16")
    prefill = jax.jit(lambda w: decoding.prefill(w, np.ones((1, 5), int), np.array([5]), SHAPE, 8))
    text = prefill.trace(params).lower(lowering_platforms=("cuda",)).as_text()
    products = [x for x in text.splitlines() if "dot_general" in x and "batching_dims" not in x]
    assert products and all(line.count("xbf16>") == 2 for line in products)


@pytest.mark.slow
def test_each_row_of_a_batch_has_its_own_draws_and_its_own_stop(model):
    options = {"tokens": 14, "temperature": 2.0}
    first, second = model.generate(["a", "a"], **options)
    assert first == model.generate("a", **options) != second
    stops = [first[3:5], second[7:9]]
    expected = [text[: min(text.find(s) for s in stops if s in text)] for text in (first, second)]
    assert model.generate(["a", "a"], stop=stops, **options) == expected
    assert model.generate([]) == []


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["cde"], ["ab"]), (["bx", "fg"], ["a", "bcd", "e", "f"]), (["bcde", "cd"], ["a", "b"])],
)
def test_a_stop_string_may_span_pieces_and_is_never_shown(stops, expected):
    assert list(until(["ab", "cd", "ef"], stops)) == expected


@pytest.mark.slow
def test_bfloat16_weights_take_half_the_memory_and_are_exported_whole(model, exported, tmp_path):
    narrow = pb.language_model(exported, precision="bfloat16")
    assert 2 * narrow.params["output"].nbytes == model.params["output"].nbytes
    tokens = np.arange(7)[None]
    found = jax.jit(lambda w: decoding.token_losses(w, tokens, tokens + 1, SHAPE))(narrow.params)
    np.testing.assert_allclose(found, model.token_losses(tokens, tokens + 1), atol=0.3)
    assert narrow.generate("a", tokens=3, temperature=0) == model.generate("a", tokens=3, top_k=1)
    again = pb.language_model(narrow.export(tmp_path / "again"))
    np.testing.assert_array_equal(again.params["output"], model.params["output"])


@pytest.mark.slow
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
    rule, numbers = rule_of(Sampling(**keys), 4)
    logits, quantiles = np.log([[0.1, 0.4, 0.2, 0.3, 9]] * 1000), np.arange(1000) / 1000
    draws = jax.jit(choose, static_argnums=2)(logits, quantiles, rule, numbers)
    shares = np.divide(weights, sum(weights))
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 1000, shares, atol=0.002)
    assert shares[draws].all()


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


@pytest.mark.parametrize(("tokenizer", "kind"), [(None, "llama"), ("Qwen2Tokenizer", "qwen2")])
def test_only_a_model_with_qwens_tokenizer_is_exported_as_a_qwen2(tokenizer, kind, tmp_path):
    shape = SHAPE.model_copy(update={"qkv_bias": True})
    weights = {name: value + 1 for name, value in init(shape, 0).items()}
    files = {"tokenizer_config.json": json.dumps({"tokenizer_class": tokenizer}).encode()}
    model = LanguageModel(shape, byte_tokenizer(), weights.copy, {}, files if tokenizer else {})
    folder = model.export(tmp_path / "export")
    assert json.loads((folder / "config.json").read_text())["model_type"] == kind
    np.testing.assert_equal(pb.language_model(folder).read_weights(), weights)


@pytest.mark.slow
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


@pytest.mark.peer("transformers")
def test_transformers_loads_an_export_and_agrees(model, exported):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(exported)("a 世界\n")["input_ids"]
    assert ids == model.tokenizer.encode("a 世界\n")
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(exported)(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(model.logits(ids), theirs, atol=1e-4)
