"""Small safetensors checkpoints, laid out as transformers saves them."""

import json
import re
from collections import Counter
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from tests.support.vocabularies import BYTE_LETTERS, spelled_by_byte

WIDTH, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, EXPERTS, VOCABULARY = 64, 4, 2, 32, 96, 3, 512
TEXT = "It's 2048 o'clock:  the quick brown fox\n\njumps over 13 LazyDogs, naïvely... 你好 the theme of them there"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def learnt_merges(words, count=60):
    words, merges = [list(word) for word in words], []
    while len(merges) < count and (pairs := Counter(pair for word in words for pair in pairwise(word))):
        merges.append(max(pairs, key=pairs.get))
        for word in words:
            for place in range(len(word)):
                if tuple(word[place : place + 2]) == merges[-1]:
                    word[place : place + 2] = ["".join(merges[-1])]
    return merges


def described_tokenizer(specials, alphabet, words, model, **stages):
    """A tokenizer.json in the layout that published checkpoints have, with the model's defaults left out."""
    merges = learnt_merges(words)
    tokens = dict.fromkeys([*specials, *alphabet, *map("".join, merges)])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(specials)],
        **stages,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
        | model,
    }


def trained_tokenizer(pre_tokenizer=BYTE_LEVEL, **model):
    words = map(spelled_by_byte, re.findall(r" ?\S+", TEXT))
    specials = ["<s>", "</s>", "<|turn|>"]
    return described_tokenizer(specials, BYTE_LETTERS.values(), words, model, pre_tokenizer=pre_tokenizer)


def checkpoint_tensors(model_type="llama"):
    shapes = {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD_SIZE, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_SIZE),
    }
    if model_type == "granitemoe":
        layer["block_sparse_moe.router.layer"] = (EXPERTS, WIDTH)
        layer["block_sparse_moe.input_linear"] = (EXPERTS, 2 * HIDDEN, WIDTH)
        layer["block_sparse_moe.output_linear"] = (EXPERTS, WIDTH, HIDDEN)
    else:
        layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "mlp.down_proj": (WIDTH, HIDDEN)}
    shapes |= {f"layers.0.{name}.weight": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {f"model.{name}": rng.normal(0, 0.2, shape).astype(np.float16) for name, shape in shapes.items()}


def write_checkpoint(folder, tensors=None, tokenizer=None, **config):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "rope_scaling": None,
    } | config
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": "{{ messages[0].content }}"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer or trained_tokenizer(), indent=1))
    save_file(tensors or checkpoint_tensors(config["model_type"]), folder / "model.safetensors")
    return folder
