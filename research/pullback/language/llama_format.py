"""Hugging Face's Llama and Qwen folders: config and tensor names to and from the decoder's."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that most published weights use)
import numpy as np
from safetensors import SafetensorError, safe_open

from pullback.data.files import read_json
from pullback.data.tensor_file import write_tensors
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.models.transformer.shape import RopeScaling, Shape, tensor_shapes
from pullback.settings import validated

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTPUT_BIAS = "model.layers.{}.self_attn.o_proj.bias"
_FLOATS = ("F64", "F32", "F16", "BF16")

_REQUIRED_KEYS = {
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "ffn_dim": "intermediate_size",
}
_OPTIONAL_KEYS = {  # with the defaults of transformers' LlamaConfig
    "n_kv_head": ("num_key_value_heads", None),
    "block_size": ("max_position_embeddings", 2048),
    "rope_base": ("rope_theta", 10000.0),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
    "init_std": ("initializer_range", 0.02),
    "head_dim": ("head_dim", None),
}
_OTHER_KEYS = ("qkv_bias", "qk_norm", "rope_scaling", "dropout")  # only training uses the last
_ONLY_VALUES = {  # options that would change the arithmetic; each may also be absent or null
    "hidden_act": "silu",
    "mlp_bias": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}


class _Family(NamedTuple):
    """A `model_type`. `defaults` and `only_values` are its own, beside Llama's above."""

    architecture: str
    qkv_bias: bool
    qk_norm: bool
    defaults: dict[str, Any]
    only_values: dict[str, Any]


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_QWEN_ONLY = {"use_sliding_window": False, "attention_bias": False}
_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", False, False, {}, {"sliding_window": None}),
    "qwen2": _Family("Qwen2ForCausalLM", True, False, _QWEN, _QWEN_ONLY),
    "qwen3": _Family("Qwen3ForCausalLM", False, True, _QWEN | {"head_dim": 128}, _QWEN_ONLY),
}
_TENSORS = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention.norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.query_bias": "self_attn.q_proj",
    "attention.key_bias": "self_attn.k_proj",
    "attention.value_bias": "self_attn.v_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.out": "self_attn.o_proj",
    "ffn.norm": "post_attention_layernorm",
    "ffn.gate": "mlp.gate_proj",
    "ffn.up": "mlp.up_proj",
    "ffn.down": "mlp.down_proj",
}


def read_shape(config: Mapping[str, Any], path: Path) -> Shape:
    """The architecture in a config.json. An option that the decoder lacks is refused by name."""

    def refuse(key: str, *supported: object) -> InputError:
        given, others = json.dumps(config.get(key)), " or ".join(map(json.dumps, supported))
        return InputError(f"{path}: {key} = {given} is not supported, only {others}")

    if not (family := _FAMILIES.get(str(config.get("model_type")))):
        raise refuse("model_type", *_FAMILIES)
    for key, supported in (_ONLY_VALUES | family.only_values).items():
        if config.get(key) not in (None, supported):
            raise refuse(key, supported)
    if any(kind != "full_attention" for kind in config.get("layer_types") or ()):
        raise refuse("layer_types", "full_attention")
    if missing := [key for key in _REQUIRED_KEYS.values() if key not in config]:
        raise InputError(f"{path} lacks {', '.join(missing)}")
    values = {ours: config[theirs] for ours, theirs in _REQUIRED_KEYS.items()}
    given = family.defaults | dict(config)
    values |= {ours: given.get(*theirs) for ours, theirs in _OPTIONAL_KEYS.items()}
    values["qkv_bias"] = family.qkv_bias or bool(config.get("attention_bias"))
    values["qk_norm"] = family.qk_norm

    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # transformers 4, 5
    rope = config.get(key) or {}
    kind = isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default"))
    wanted = list(RopeScaling.model_fields) if kind == "llama3" else []
    if (
        kind not in ("default", "llama3")
        or rope.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor"} != {*wanted}
        or rope.get("partial_rotary_factor", 1) != 1
    ):
        llama3 = dict.fromkeys(RopeScaling.model_fields, "...")
        raise refuse(key, {"rope_type": "default"}, {"rope_type": "llama3"} | llama3)
    values["rope_base"] = rope.get("rope_theta", values["rope_base"])
    values["rope_scaling"] = {name: rope[name] for name in wanted} or None
    shape = validated(Shape, values, str(path))
    plain = shape.head_size * shape.n_head == shape.n_embd
    return shape.model_copy(update={"head_dim": None}) if plain else shape


def as_stored(folder: Path, shape: Shape) -> Shape:
    """`shape` untied, as transformers unties it, if the weights hold a head of their own."""
    heads = [tensor for _, _, tensor in _tensors(folder, [_HEAD])]
    if not heads or all(np.array_equal(t, heads[0]) for _, _, t in _tensors(folder, [_EMBEDDING])):
        return shape
    notify(f"{folder} holds an {_HEAD} unlike its embedding, so tie_word_embeddings is ignored.")
    return shape.model_copy(update={"tie_embeddings": False})


def require_no_output_bias(folder: Path, shape: Shape) -> None:
    """Llama's `attention_bias` is `qkv_bias` and a bias on the output, which the decoder lacks."""
    names = _output_biases(shape)
    if sum(not tensor.any() for _, _, tensor in _tensors(folder, names)) < len(names):
        raise InputError(
            f"{folder / CONFIG}: attention_bias = true is not supported, unless o_proj's bias is 0"
        )


def _output_biases(shape: Shape) -> list[str]:
    return [_OUTPUT_BIAS.format(layer) for layer in range(shape.n_layer) if shape.qkv_bias]


def read_weights(folder: Path, shape: Shape) -> dict[str, np.ndarray]:
    """Float32 parameters from one safetensors file or several shards, a tensor at a time."""
    sizes = tensor_shapes(shape)
    ours = {_their_name(name): name for name in sizes}
    if shape.tie_embeddings:  # the one matrix may be stored under either name, or under both
        ours[_HEAD] = "embedding"
    params = {}
    for path, theirs, tensor in _tensors(folder):
        if theirs.endswith("rotary_emb.inv_freq"):
            continue  # some writers store these, which follow from the config
        if theirs in _output_biases(shape) and not tensor.any():
            continue
        if theirs not in ours:
            raise InputError(f"{path} holds {theirs}, which {CONFIG}'s model does not have")
        name = ours[theirs]
        params[name] = np.ascontiguousarray(_turned(name, tensor.astype(np.float32)))
        if params[name].shape != sizes[name]:
            raise InputError(f"{path}: {theirs} has shape {tensor.shape}, against {CONFIG}")
    if missing := [theirs for theirs, name in ours.items() if name not in params]:
        raise InputError(f"the weights in {folder} lack {', '.join(missing[:3])}")
    return params


def write(
    folder: Path,
    shape: Shape,
    params: Mapping[str, Any],
    ids: Mapping[str, Any],
    tokenizer: str | None,
) -> None:
    """Write config.json and the weights. `ids` are the special tokens, such as `eos_token_id`.

    transformers gives every qwen2 Qwen's tokenizer. A model whose `tokenizer` is of another class
    is therefore written as a Llama with `attention_bias`.
    """
    _check_expressible(shape, params)
    model_type, scaling = _model_type(shape), shape.rope_scaling
    if as_llama := model_type == "qwen2" and tokenizer and "Qwen2" not in tokenizer:
        model_type = "llama"
    config = {
        "architectures": [_FAMILIES[model_type].architecture],
        "model_type": model_type,
        **{theirs: getattr(shape, ours) for ours, theirs in _REQUIRED_KEYS.items()},
        **{theirs: getattr(shape, ours) for ours, (theirs, _) in _OPTIONAL_KEYS.items()},
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "rope_scaling": scaling and {"rope_type": "llama3", **scaling.model_dump()},
        "hidden_act": "silu",
        "torch_dtype": "float32",
        **({"attention_bias": True} if as_llama else {}),
        **ids,
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    tensors = {_their_name(name): _turned(name, np.asarray(x)) for name, x in params.items()}
    if as_llama:
        tensors |= dict.fromkeys(_output_biases(shape), np.zeros(shape.n_embd, np.float32))
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def _model_type(shape: Shape) -> str:
    for name, family in _FAMILIES.items():
        if (family.qkv_bias, family.qk_norm) == (shape.qkv_bias, shape.qk_norm):
            return name
    raise InputError("cannot export: no format has both model.qkv_bias and model.qk_norm")


def _check_expressible(shape: Shape, params: Mapping[str, Any]) -> None:
    """Refuse a variant of the decoder that would load elsewhere as a plain Llama."""
    if shape.variant:
        raise InputError("cannot export: Llama's format has no place for the code of model.source")
    for key, field in type(shape).model_fields.items():
        if key not in {*_REQUIRED_KEYS, *_OPTIONAL_KEYS, *_OTHER_KEYS}:
            setting = f"model.{key} = {getattr(shape, key)!r}"
            if getattr(shape, key) != field.get_default(call_default_factory=True):
                raise InputError(f"cannot export: Llama's format has no key for {setting}")
            if key != "mlp":  # whose default is Llama's
                notify(f"The export leaves out {setting}: Llama's format has no key for it.")
    for name in params:
        if re.sub(r"^layers\.\d+\.", "", name) not in _TENSORS:
            raise InputError(f"cannot export: Llama's format has no place for the tensor {name}")


def _tensors(
    folder: Path, only: Collection[str] | None = None
) -> Iterator[tuple[Path, str, np.ndarray]]:
    names = [WEIGHTS]
    if (index := folder / f"{WEIGHTS}.index.json").exists() and not (folder / WEIGHTS).exists():
        names = sorted(
            {Path(name).name for name in read_json(index).get("weight_map", {}).values()}
        )
    for path in (folder / name for name in names):
        if not path.exists():
            raise InputError(f"{path} is missing. Weights must be safetensors, never a pickle")
        try:
            with safe_open(path, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118  (not a dict)
                    # A LlamaModel, which has no head, saves its tensors without the prefix.
                    bare = key.startswith(("embed_tokens.", "layers.", "norm."))
                    name = f"model.{key}" if bare else key
                    if only is not None and name not in only:
                        continue
                    if (kind := file.get_slice(key).get_dtype()) not in _FLOATS:
                        raise InputError(f"{path}: {key} is {kind}, and only floats are supported")
                    yield path, name, file.get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from None


def _their_name(name: str) -> str:
    if name.startswith("layers."):
        _, index, part = name.split(".", 2)
        kind = "bias" if part.endswith("bias") else "weight"
        return f"model.layers.{index}.{_TENSORS[part]}.{kind}"
    return f"{_TENSORS[name]}.weight"


def _turned(name: str, tensor: np.ndarray) -> np.ndarray:
    """A tensor in the other layout: PyTorch stores a linear layer as (outputs, inputs)."""
    return tensor if name == "embedding" else tensor.T
