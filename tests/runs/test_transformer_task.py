import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax

import pullback as pb
from pullback.language.sources import from_checkpoint
from pullback.models.transformer import reference
from pullback.train import checkpoint

TINY = {
    "model.n_layer": 1,
    "model.n_head": 2,
    "model.n_embd": 16,
    "model.ffn_dim": 16,
    "model.block_size": 16,
    "data.validation_tokens": 256,
    "train.batch_size": 4,
    "train.warmup_steps": 2,
    "train.lr": 0.03,
    "sample.tokens": 0,
}
ARGUMENTS = [f"{key}={value}" for key, value in TINY.items()]
SENTENCE = "the <b>[red]cat\x1b sat. "


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that knows its sentence by heart, moved elsewhere and with its corpus deleted."""
    home = tmp_path_factory.mktemp("transformer")
    (home / "text.txt").write_text(SENTENCE * 200)
    sample = {"sample.prompt": "the <", "sample.tokens": 12, "sample.temperature": 0}
    keys = TINY | sample | {"data.path": home / "text.txt", "train.steps": 120}
    pb.run("transformer", keys, out=home / "first")
    (home / "text.txt").unlink()
    return (home / "first").rename(home / "moved")


def test_a_moved_run_without_its_corpus_generates(trained, cli):
    run = pb.load(trained)
    assert run.results["validation_loss"] < 0.2
    assert run.generate("the <", tokens=40, temperature=0) == (SENTENCE * 3)[5:45]
    done = cli("generate", trained, "--prompt", "the <", "-n", 12, "--greedy", "--json")
    assert json.loads(done.stdout)["text"] == SENTENCE[5:17]
    assert cli("generate", trained, "--prompt", "Ω 世界 🙂", "-n", 3).stdout.startswith("Ω 世界 🙂")


@pytest.mark.slow
def test_the_command_generates_a_batch_in_bfloat16_up_to_a_stop(trained, cli):
    common = ("generate", trained, "--prompt", "a", "--prompt", "bc", "-n", 9)
    common += ("--precision", "bfloat16")
    texts = json.loads(cli(*common, "--json").stdout)["text"]
    stopped = json.loads(cli(*common, "--stop", texts[1][2], "--json").stdout)["text"]
    assert stopped == [text.partition(texts[1][2])[0] for text in texts]
    assert cli(*common).stdout.count("\n---\nbc") == 1


def test_generated_text_stays_text(trained, cli):
    streamed, whole = (
        cli("generate", trained, "--prompt", "the <", "-n", 12, "--greedy", how).stdout
        for how in ("--stream", "--no-stream")
    )
    assert streamed == whole and "<b>[red]cat" in whole and "\x1b" not in whole
    run = pb.load(trained)
    assert "<b>[red]cat" in str(run) and "\x1b sat" not in str(run)
    assert "&lt;b&gt;[red]cat" in run._repr_html_()


@pytest.mark.slow
def test_evaluation_scores_every_token_of_a_text(trained, tmp_path, cli):
    done = cli("evaluate", trained)
    assert done.exit_code == 2 and "--data" in done.stderr
    (tmp_path / "new.txt").write_text(text := SENTENCE * 3 + "a dog ran")
    found = json.loads(cli("evaluate", trained, "--data", tmp_path / "new.txt", "--json").stdout)
    model, ids, losses = pb.language_model(trained), list(text.encode()), []
    for start in range(0, len(ids) - 1, 16):
        logits = model.logits((ids[start:] + [0] * 16)[:16], fast=False).astype(float)
        targets = ids[start + 1 : start + 17]
        losses += [np.log(np.exp(z).sum()) - z[t] for z, t in zip(logits, targets, strict=False)]
    assert found["tokens"] == len(losses) == len(ids) - 1
    assert found["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(np.log2(found["perplexity"]))


def test_a_truncated_checkpoint_is_refused(trained, tmp_path, cli):
    weights = (
        checkpoint.latest(shutil.copytree(trained, tmp_path / "r")).path / "weights.safetensors"
    )
    weights.write_bytes(weights.read_bytes()[:999])
    done = cli("generate", tmp_path / "r")
    assert done.exit_code == 2 and "weights.safetensors is truncated" in done.stderr


@pytest.mark.slow
def test_twenty_steps_equal_seven_and_thirteen_with_a_trained_vocabulary(tmp_path):
    keys = TINY | {"data.tokenizer": "bpe", "model.vocab_size": 300}
    pb.run("transformer", keys | {"train.steps": 20}, out=tmp_path / "whole")
    pb.run("transformer", keys | {"train.steps": 7}, out=tmp_path / "parts")
    pb.run(tmp_path / "parts", {"train.steps": 20}, resume=True)
    whole, parts = (checkpoint.latest(tmp_path / name) for name in ("whole", "parts"))
    assert whole.step == 20 and whole.checksums == parts.checksums
    assert pb.language_model(tmp_path / "parts").tokenizer.size == 300


@pytest.mark.slow
def test_fine_tuning_starts_from_an_export_and_leaves_frozen_parts(trained, tmp_path, cli):
    assert cli("export", trained, tmp_path / "llama").exit_code == 0
    keys = {k: v for k, v in TINY.items() if not k.startswith("model.")}
    keys |= {"model.weights": tmp_path / "llama", "model.block_size": 64}  # over its context
    keys |= {"train.steps": 2, "train.freeze": ["layers"]}
    tuned = pb.run("finetune", keys, out=tmp_path / "tuned")
    after = tuned.params
    assert tuned.evaluate().values["window"] == 16 and not tuned.state
    before = pb.language_model(trained).params
    assert {k for k in before if not np.array_equal(before[k], after[k])} == {"embedding", "norm"}
    with pytest.raises(pb.InputError, match=r"model\.n_layer is 3, but .* has 1"):
        pb.run("finetune", keys | {"model.n_layer": 3}, out=tmp_path / "other")
    with pytest.raises(pb.InputError, match="has a context of 16"):
        pb.run("finetune", keys | {"model.block_size": 32}, out=tmp_path / "other")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.n_layers=2", "Did you mean 'model.n_layer'"),
        ("model.n_head=many", "model.n_head = 'many'"),
        ("model.n_head=3", "multiple of twice n_head"),
        ("model.vocab_size=65", "every byte has a token"),
        ("model.n_embd=4000000", "Lower train.batch_size"),
        ("data.path=missing.txt", "missing.txt does not exist"),
        ("data.path=short.txt", "short.txt is shorter than one window"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, monkeypatch, cli, override, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("too short")
    done = cli("run", "transformer", *ARGUMENTS, override, "--out", "run")
    assert done.exit_code == 2 and message in done.stderr and not (tmp_path / "run").exists()


def test_an_existing_run_is_not_overwritten(trained, cli):
    done = cli("run", "transformer", *ARGUMENTS, "--out", trained)
    assert done.exit_code == 2 and checkpoint.latest(trained).step == 120


@pytest.mark.slow
def test_a_variant_trains_with_dropout_and_scores_and_generates_without(tmp_path, cli):
    (tmp_path / "text.txt").write_text(SENTENCE * 20)
    keys = TINY | {"model.qk_norm": True, "model.mlp": "relu2", "model.dropout": 0.5}
    keys |= {"data.path": tmp_path / "text.txt", "train.steps": 60}
    run = pb.run("transformer", keys, out=tmp_path / "run")
    assert run.metrics["loss"].dropna().iloc[-1] > 1.2 * run.results["validation_loss"]
    ids = [*b"the <b>", *run.best.model.generate_ids("the <b>", tokens=4, temperature=0)]
    assert ids[7:] == run.model.logits(ids[:-1])[6:].argmax(1).tolist()
    done = cli("export", run.path, tmp_path / "llama", "--best")
    assert done.exit_code == 2 and "no key for model.mlp" in done.stderr


@pytest.mark.slow
def test_divergence_exits_with_one_and_names_the_step(tmp_path, cli):
    done = cli("run", "transformer", *ARGUMENTS, "train.lr=1e30", "--out", tmp_path / "run")
    assert done.exit_code == 1 and "diverged" in done.stderr and "at step" in done.stderr


@pytest.mark.slow
def test_the_benchmark_of_a_run_clamps_its_window(trained, cli, monkeypatch):
    from pullback.measure import throughput

    monkeypatch.setattr(throughput.measure, "__defaults__", (0.02,))
    report = json.loads(cli("bench", trained, "bench.window=999", "--json").stdout)
    assert report["window"] == 16 and "clamped" in report["notes"][0]
    for name, tokens in {"forward": 64, "forward_backward": 64, "generate": 32}.items():
        assert report[name]["tokens_per_second"] * report[name]["ms"] == pytest.approx(1e3 * tokens)


@pytest.mark.slow
def test_a_run_on_the_reference_path_evaluates_and_generates_on_it(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(reference.Reference, "swiglu", lambda self, gate, up: 30 * up)
    (tmp_path / "text.txt").write_text(SENTENCE * 20)
    # No other test compiles this shape, so the edit stays out of their programs.
    keys = TINY | {"model.fast": False, "model.rope_base": 77, "data.path": tmp_path / "text.txt"}
    run = pb.run("transformer", keys | {"train.steps": 10}, out=tmp_path / "run")
    ids = list(b"the <b>[red]cat sat. ")
    for _ in range(4):
        ids.append(int(run.model.logits(ids[-16:], fast=False)[-1].argmax()))
    model = pb.language_model(run.path)
    assert list(model.generate_ids(ids[:-4], tokens=4, temperature=0)) == ids[-4:]
    assert not np.allclose(model.logits(ids[:16], fast=True), model.logits(ids[:16]), atol=0.1)

    (tmp_path / "new.txt").write_bytes(window := SENTENCE.encode()[:17])
    expected = -log_softmax(model.logits(list(window[:16])), 1)[range(16), list(window[1:])].mean()
    done = cli("evaluate", run.path, "--data", tmp_path / "new.txt", "--json")
    assert json.loads(done.stdout)["loss"] == pytest.approx(expected, rel=1e-4)

    saved = checkpoint.latest(run.path)
    del saved.metadata["fast"]  # as the first release wrote it
    assert not from_checkpoint(saved).fast


@pytest.mark.slow
def test_the_small_model_is_checked_on_three_paths_with_every_native_kernel(cli):
    report = json.loads(cli("gradcheck", "transformer", "--json").stdout)
    assert report["passed"] and "projection.backward" in report["coverage"]["native_kernels"]
    assert {probe["target"] for probe in report["probes"]} == {"reference", "fast", "decoding"}


@pytest.mark.exhaustive
def test_a_second_run_finds_every_large_program_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command = [sys.executable, "-m", "pullback", "run", "transformer", *ARGUMENTS, "train.steps=2"]
    first, second = (
        subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True, check=True)
        for more in ([], ["train.lr=0.5", "train.steps=3", "seed=1"])
    )
    hit = "cache hit for 'jit_whole_step'"
    assert hit not in first.stderr and hit in second.stderr


@pytest.mark.slow
def test_a_sweep_over_tokenizers_compares_bits_per_byte(tmp_path):
    (tmp_path / "text.txt").write_text("abc," * 2000)
    cases = {"bytes": {}, "bpe": {"data.tokenizer": "bpe", "model.vocab_size": 257}}
    keys = {"data.path": tmp_path / "text.txt", "train.steps": 0, "model.fast": False}
    sweep = pb.sweep("transformer", TINY | keys | {"sweep.cases": cases}, out=tmp_path / "s")
    runs, change = sweep.to_frame(), sweep.summary().groupby("result")["difference"].last()
    bits = runs["validation_loss"] / np.log(2) / [1, 4 / 3]  # one merge leaves three tokens of four
    np.testing.assert_allclose(runs["validation_bits_per_byte"], bits, rtol=0.02)
    assert change["validation_bits_per_byte"] < 0 and np.isnan(change["validation_loss"])
    assert "tokenizers differ" in str(sweep)
