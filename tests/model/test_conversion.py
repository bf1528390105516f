import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from pillion.engine import text
from pillion.engine.errors import ModelError
from pillion.engine.model import ModelFile, resolve, writer
from tests.support.checkpoints import (
    BYTE_LEVEL,
    HEAD_SIZE,
    HIDDEN,
    TEXT,
    WIDTH,
    checkpoint_tensors,
    described_tokenizer,
    trained_tokenizer,
    write_checkpoint,
)


@pytest.fixture
def folder(tmp_path, own_cache):
    return tmp_path / "my modèle"


def values(tensor):
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType[tensor.format]).squeeze()


def converted(folder, **options):
    return ModelFile(resolve(write_checkpoint(folder, **options)))


def test_the_real_model_equals_what_llama_cpp_converts(smollm):
    """The digests are of `convert_hf_to_gguf.py --outtype f16` at llama.cpp f5e6915."""
    model, weights = ModelFile(smollm), hashlib.sha256()
    for name, tensor in sorted(model.tensors.items()):
        weights.update(name.encode() + values(tensor).astype(np.float16).tobytes())
    keys = ("tokens", "token_type", "merges", "pre", "bos_token_id", "eos_token_id", "add_bos_token")
    vocabulary = [np.array(model.metadata[f"tokenizer.ggml.{key}"], object).tolist() for key in keys]
    assert weights.hexdigest()[:16] == "ca64c3675ac6699d"
    assert hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16] == "76555d95c4a7632f"
    assert {tensor.format for tensor in model.tensors.values()} == {"BF16", "F32"}


def test_rotated_queries_and_biases_keep_their_pairs(folder):
    tensors = checkpoint_tensors()
    name = "model.layers.0.self_attn.q_proj"
    tensors[f"{name}.bias"] = np.arange(len(tensors[f"{name}.weight"]), dtype=np.float16)
    model = converted(folder, tensors=tensors)
    for part in ("weight", "bias"):
        before = tensors[f"{name}.{part}"].reshape(-1, HEAD_SIZE, *tensors[f"{name}.{part}"].shape[1:])
        after = values(model.tensors[f"blk.0.attn_q.{part}"]).reshape(before.shape)
        assert np.array_equal(after[:, 0::2], before[:, : HEAD_SIZE // 2])
        assert np.array_equal(after[:, 1::2], before[:, HEAD_SIZE // 2 :])


def test_granite_experts_are_split_and_scales_kept(folder, monkeypatch):
    monkeypatch.setattr(writer, "PIECE_VALUES", 7 * WIDTH)
    model = converted(folder, model_type="granitemoe", logits_scaling=6, residual_multiplier=0.25)
    fused = checkpoint_tensors("granitemoe")["model.layers.0.block_sparse_moe.input_linear.weight"]
    assert np.array_equal(values(model.tensors["blk.0.ffn_gate_exps.weight"]), fused[:, :HIDDEN])
    assert np.array_equal(values(model.tensors["blk.0.ffn_up_exps.weight"]), fused[:, HIDDEN:])
    assert model.tensors["blk.0.ffn_gate_inp.weight"].format == "F32"
    scales = [model.metadata[f"granitemoe.{key}_scale"] for key in ("logit", "residual", "embedding")]
    assert scales == [6, 0.25, 1]


def test_q8_0_is_made_only_when_asked(folder):
    stored = converted(folder).tensors["blk.0.ffn_up.weight"]
    quantised = ModelFile(resolve(f"{folder}:q8_0")).tensors["blk.0.ffn_up.weight"]
    assert (stored.format, quantised.format) == ("F16", "Q8_0")
    assert np.abs(values(quantised) - values(stored)).max() < np.abs(values(stored)).max() / 200
    with pytest.raises(ModelError, match="Q4_K_M needs a ready-made GGUF"):
        resolve(f"{folder}:Q4_K_M")


def test_llama_3_rope_factors(folder):
    rope = {"rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    model = converted(folder, rope_parameters=rope | {"original_max_position_embeddings": 8192})
    assert model.metadata["llama.rope.freq_base"] == 500000
    # From transformers' rotary embedding for this config.
    assert values(model.tensors["rope_freqs.weight"]) == pytest.approx([1] * 8 + [2.69453] + [8] * 7, rel=1e-5)


def regex_splitter(digits):
    pattern = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    pattern += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


def sentencepiece(**stages):
    words = ["▁" + word for word in TEXT.split()]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"".join(words)]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    adding_bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, first],
        "pair": [first, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    model = {"byte_fallback": True, "unk_token": "<unk>"}
    return described_tokenizer(["<unk>", "<s>", "</s>"], alphabet, words, model, post_processor=adding_bos, **stages)


MARKING = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}


@pytest.mark.parametrize("newest_layout", [False, True])
@pytest.mark.parametrize(
    ("pre", "description"),
    [
        ("gpt-2", trained_tokenizer()),
        ("qwen2", trained_tokenizer(regex_splitter(r"\p{N}"))),
        ("dbrx", trained_tokenizer(regex_splitter(r"\p{N}{1,3}"))),
        ("llama-bpe", trained_tokenizer(regex_splitter(r"\p{N}{1,3}"), ignore_merges=True)),
        ("default", sentencepiece(normalizer={"type": "Sequence", "normalizers": MARKING})),
        ("default", sentencepiece(pre_tokenizer=METASPACE)),
        ("default", sentencepiece(pre_tokenizer=METASPACE | {"prepend_scheme": "never", "split": False})),
    ],
)
def test_the_converted_tokenizer_gives_the_original_ids(folder, pre, description, newest_layout):
    original = Tokenizer.from_str(json.dumps(description))
    metadata = converted(folder, tokenizer=json.loads(original.to_str()) if newest_layout else description).metadata
    sample = TEXT + " Zebra 🦓 20481"
    assert metadata["tokenizer.ggml.pre"] == pre
    assert text.Tokenizer(metadata).encode(sample) == original.compile().encode(sample).ids


def test_further_end_tokens_and_the_template_file_are_kept(folder):
    write_checkpoint(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    metadata = ModelFile(resolve(folder)).metadata
    assert [metadata[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos", "eot")] == [0, 1, 2]
    assert metadata["tokenizer.chat_template"] == "a\nb"


def test_shards_and_files_saved_on_windows_give_the_same_model(folder):
    plain = resolve(write_checkpoint(folder)).read_bytes()
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "model.safetensors").unlink()
    tensors = list(checkpoint_tensors().items())
    save_file(dict(tensors[::2]), folder / "model-00001-of-00002.safetensors")
    with pytest.raises(ModelError, match="lacks the file model-00002-of-00002"):
        resolve(folder)
    save_file(dict(tensors[1::2]), folder / "model-00002-of-00002.safetensors")
    assert resolve(folder).read_bytes() == plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "mamba"}, "this is 'mamba'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"hidden_size": "64"}, "'hidden_size' should be a whole number"),
        ({"rms_norm_eps": 1e99}, "rms_norm_eps should be"),
        ({"quantization_config": {}}, "already quantised"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_scaling": "yarn"}, "should hold a JSON object"),
        ({"num_hidden_layers": 2}, "model.layers.1.input_layernorm.weight is missing"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"intermediate_size": 32}, r"shape \(96, 64\), but the config implies \(32, 64\)"),
        ({"tensors": checkpoint_tensors() | {"extra": np.zeros(1, np.float32)}}, "'extra' is not part of a llama"),
        ({"tensors": {"model.norm.weight": np.zeros(64, np.int8)}}, "has the type I8"),
        ({"tokenizer": json.loads(Tokenizer(models.WordPiece({"[UNK]": 0})).to_str())}, "only BPE"),
        ({"tokenizer": trained_tokenizer(regex_splitter(r"\p{N}{1,2}"))}, "splits text in a way"),
        ({"tokenizer": trained_tokenizer(BYTE_LEVEL | {"add_prefix_space": True})}, "splits text in a way"),
        ({"tokenizer": trained_tokenizer(regex_splitter(r"\p{N}")["pretokenizers"][0])}, "splits text in a way"),
        ({"tokenizer": sentencepiece(pre_tokenizer={"type": "Whitespace"})}, "the step Whitespace"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(folder, own_cache, options, message):
    with pytest.raises(ModelError, match=f"cannot convert my modèle: .*{message}"):
        converted(folder, **options)
    assert not list(own_cache.rglob("*.gguf"))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_cut_off_or_pointer_file_is_named(folder, name):
    path = write_checkpoint(folder) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        resolve(folder)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=f"{name} is a Git LFS pointer"):
        resolve(folder)


def test_conversion_happens_once_until_the_source_changes(folder, own_cache):
    def converts(_=None):
        reports = []
        resolve(folder, lambda *report: reports.append(report))
        return bool(reports)

    write_checkpoint(folder)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(converts, range(4))) == 1
    assert not converts()
    (folder / "earlier-F16.gguf").touch()
    assert converted(folder, rope_theta=123456).metadata["llama.rope.freq_base"] == 123456
    assert len(list(own_cache.rglob("*.gguf"))) == 1


def run_conversion(folder, script):
    prelude = "import os, sys; from pillion.engine.model import resolve; folder = sys.argv[1]\n"
    return subprocess.run([sys.executable, "-c", prelude + script, folder], capture_output=True, text=True)


def test_a_killed_conversion_leaves_nothing_that_is_used_or_kept(folder, own_cache):
    converted(folder)
    write_checkpoint(folder, rope_theta=123456)
    assert run_conversion(folder, "resolve(folder, lambda *_: os._exit(9))").returncode == 9
    assert list(own_cache.rglob("*.partial"))
    assert ModelFile(resolve(folder)).metadata["llama.rope.freq_base"] == 123456
    assert not list(own_cache.rglob("*.partial"))


@pytest.mark.skipif(sys.platform == "win32", reason="a file size limit stands in for the full disk")
def test_a_full_disk_is_a_model_error(folder, own_cache):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); resolve(folder)"
    last_line = run_conversion(write_checkpoint(folder), script).stderr.splitlines()[-1]
    assert "ModelError" in last_line and "File too large" in last_line
    assert not [*own_cache.rglob("*.partial"), *own_cache.rglob("*.gguf")]
