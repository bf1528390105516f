import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pillion.engine.errors import ModelError, RequestError
from pillion.engine.model import ModelFile
from pillion.engine.text import Tokenizer, bpe
from pillion.engine.text.tokenizer import MAX_TEXT
from tests.support.vocabularies import vocabulary
from tests.text.record_ids import RECORDED, TEXT, VOCABULARIES

LLAMA_CPP_IDS = json.loads(RECORDED.read_text())
TOKENIZERS = {name: Tokenizer(metadata) for name, metadata in VOCABULARIES.items()}


@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm", "refact"])
def test_public_cases(shared_data, name):
    stem = f"ggml-vocab-{name}.gguf"
    with ModelFile(shared_data / "vocab" / stem) as file:
        tokenizer = Tokenizer(file.metadata)
    texts = (shared_data / "vocab" / f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (shared_data / "vocab" / f"{stem}.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_bos=False, parse_special=False) == list(map(int, line.split())), text


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_equal_llama_cpps(name):
    assert [TOKENIZERS[name].encode(TEXT, parse_special=parse) for parse in (True, False)] == LLAMA_CPP_IDS[name]


def test_a_real_models_ids_equal_llama_cpps(smollm):
    with ModelFile(smollm) as file:
        assert Tokenizer(file.metadata).encode(TEXT) == LLAMA_CPP_IDS["SmolLM2"][0]


def test_the_recorded_text_tells_every_splitter_apart():
    # BOS, which is 0, is left out of the comparison.
    assert len({tuple(filter(None, ids[0])) for ids in LLAMA_CPP_IDS.values()}) == len(LLAMA_CPP_IDS)


@pytest.mark.parametrize("name", sorted(VOCABULARIES.keys() - {"gemma4"}))
def test_a_long_text_gets_the_same_ids_in_parts_as_whole(name, monkeypatch):
    pick = random.Random(0)
    text = "".join(TEXT[start : start + 9] for start in pick.choices(range(len(TEXT)), k=4000)).replace("<", "")
    in_parts = TOKENIZERS[name].encode(text)
    monkeypatch.setattr(bpe, "_PAGES", bpe._EVERYTHING)
    monkeypatch.setattr(bpe, "_LINES", bpe._EVERYTHING)
    assert Tokenizer(VOCABULARIES[name]).encode(text) == in_parts


@given(st.text(st.characters(exclude_characters="▁", exclude_categories=["Cs"])))
def test_text_survives_a_round_trip(text):
    for name in ("qwen35", "gemma4", "sentencepiece, no prefix"):
        assert TOKENIZERS[name].decode(TOKENIZERS[name].encode(text, add_bos=False)) == text


@pytest.mark.parametrize("name", ["gpt-2", "qwen2"])
@pytest.mark.parametrize("length", [2, 64, 65, 66, 129, 1_100_001])
def test_a_run_of_spaces_leaves_its_last_to_the_next_word(name, length):
    tokenizer = Tokenizer(vocabulary("gpt2", "  x", pre=name))
    pieces = [tokenizer.vocabulary.piece(token) for token in tokenizer.encode(" " * length + "x")]
    pairs, odd = divmod(length - 1, 2)
    assert pieces == [b"  "] * pairs + [b" "] * odd + [b" x"]


@pytest.mark.parametrize(("kind", "spelling"), [("gpt2", "#"), ("llama", "<0x23>")])
def test_a_byte_that_the_vocabulary_lacks_is_left_out_and_parts_its_neighbours(kind, spelling):
    metadata = vocabulary(kind, "!?", add_bos_token=False, add_space_prefix=False)
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index(spelling)] = "unused"
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("!?") == [tokens.index("!?")]
    assert tokenizer.encode("!#?") == [tokens.index("!"), tokens.index("?")]


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    tokenizer = TOKENIZERS["qwen2"]
    assert tokenizer.decode(tokenizer.encode("a\ud83d b\udfff")) == "a\ufffd b\ufffd"


@pytest.mark.parametrize("name", ["llama-bpe", "tekken", "sentencepiece", "gemma4"])
def test_bos_is_added_once(name):
    tokenizer = TOKENIZERS[name]
    assert tokenizer.encode("<start>a") == tokenizer.encode("a") == [0, *tokenizer.encode("a", add_bos=False)]


def test_eos_follows_plain_text_if_the_file_asks_for_it():
    plain, asking = (Tokenizer(vocabulary("llama", "a", add_eos_token=flag)) for flag in (False, True))
    assert asking.encode("a") == [*plain.encode("a"), asking.eos]
    assert asking.encode("a", add_bos=False) == plain.encode("a", add_bos=False)


def test_ollamas_names_for_tokenizers():
    gemma = VOCABULARIES["gemma4"] | {"tokenizer.ggml.model": "llama"}
    assert Tokenizer(gemma).encode(TEXT) == LLAMA_CPP_IDS["gemma4"][0]
    llama = {key: value for key, value in VOCABULARIES["llama-bpe"].items() if not key.endswith(".pre")}
    tokens, types = llama["tokenizer.ggml.tokens"], llama["tokenizer.ggml.token_type"]
    added = [*(f"unused{token}" for token in range(len(tokens), 128_009)), "<|eot_id|>"]
    llama |= {"tokenizer.ggml.tokens": tokens + added, "tokenizer.ggml.token_type": np.pad(types, (0, len(added)))}
    assert Tokenizer(llama).encode(TEXT) == LLAMA_CPP_IDS["llama-bpe"][0]


def test_no_merge_makes_a_control_token():
    metadata = vocabulary("gemma4", "<s", words=[">"])
    metadata["tokenizer.ggml.merges"].append("<s >")
    assert 0 not in Tokenizer(metadata).encode("<s>", add_bos=False, parse_special=False)


def test_end_tokens_are_known_by_key_and_by_spelling():
    def ends(*controls, **keys):
        tokenizer = Tokenizer(vocabulary("gpt2", controls=controls, **keys))
        return {tokenizer.decode([token]) for token in tokenizer.end_tokens}

    assert ends("<b>", "<e>", "<x>", "<|im_end|>", "<y>", eot_token_id=4) == {"<e>", "<|im_end|>", "<y>"}
    assert ends("<b>", "<e>", "<x>", eos_token_ids=np.array([1, 2])) == {"<e>", "<x>"}
    gemma = ends("<bos>", "<eos>", "<turn|>", user_defined=["<|tool_response>", "</s>"])
    assert gemma == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt2", {"pre": "novel"}, "pre-tokenizer 'novel'"),
        ("gpt2", {"pre": None}, "tokenizer.ggml.pre"),
        ("gpt2", {"model": "bert"}, "tokenizer 'bert'"),
        ("gpt2", {"tokens": []}, "empty"),
        ("gpt2", {"tokens": np.arange(3)}, "list of texts"),
        ("gpt2", {"token_type": np.ones(3, np.int32)}, "3 token types"),
        ("gpt2", {"token_type": np.full(258, 9)}, "unknown type"),
        ("gpt2", {"merges": ["a b"]}, "merge 'a b'"),
        ("gpt2", {"merges": ["a"]}, "merge 'a'"),
        ("gpt2", {"words": ["a" * 20], "merges": [f"{'a' * 20} {'a' * 20}"]}, "merge 'aaa"),
        ("gpt2", {"eos_token_id": 999}, "eos_token_id"),
        ("gpt2", {"words": ["a" * 2000]}, "more than 1024 characters"),
        ("gpt2", {"user_defined": ["a" * length for length in range(2, 1000)]}, "prefixes"),
        ("llama", {"scores": np.zeros(2)}, "2 scores"),
        ("llama", {"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
    ],
)
def test_a_vocabulary_that_cannot_be_followed_is_refused(kind, changes, message, capfd):
    with pytest.raises(ModelError, match=message):
        Tokenizer(vocabulary(kind, **changes)).wait_until_built()
    assert not capfd.readouterr().err


@pytest.mark.parametrize("token", [-1, 10**6, 1.0, True, "1"])
def test_only_ids_are_decoded(token):
    with pytest.raises(RequestError, match="not a token id"):
        TOKENIZERS["qwen2"].decode([token])


def test_text_past_the_limit_is_refused():
    with pytest.raises(RequestError, match="limit"):
        TOKENIZERS["qwen2"].encode("a" * (MAX_TEXT + 1))
