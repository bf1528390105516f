"""transformers' float32 logits on a GGUF file's dequantised weights. It runs as a script, in a Python with torch:

python -P accuracy_transformers.py FILE CHECKPOINT OUT THREADS < tokens.json

Only the configuration comes from CHECKPOINT, so a wrong key in the file, or a wrong reading of it, shows as an error.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# For these, the converter changes no values. It reorders the rows of queries and keys where this says so.
REORDERS_HEADS = {"llama": True, "granite": True, "granitemoe": True, "qwen2": False, "qwen3": False}
EXPERT_TENSORS = {  # each is the file's tensors, stacked by rows
    "router.weight": ("ffn_gate_inp",),
    "gate.weight": ("ffn_gate_inp",),
    "experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "experts.down_proj": ("ffn_down_exps",),
}


class FileWeights:
    """The file's tensors under transformers' names and in its layout."""

    def __init__(self, path: str, config: Any) -> None:
        reader = gguf.GGUFReader(path)
        architecture = reader.fields["general.architecture"].contents()
        if architecture not in REORDERS_HEADS:
            sys.exit(f"the reference takes {', '.join(REORDERS_HEADS)} files, not {architecture}")
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        self._reordered_heads = heads if REORDERS_HEADS[architecture] else {}

    def __getitem__(self, name: str) -> Floats:
        words = name.split(".")
        if parts := EXPERT_TENSORS.get(".".join(words[-2:])):
            return np.concatenate([self._values(f"blk.{words[2]}.{part}.weight") for part in parts], axis=-2)
        stored = self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if stored == "output.weight" and stored not in self._tensors:
            stored = "token_embd.weight"
        values = self._values(stored)
        if heads := self._reordered_heads.get(words[-2]):  # from adjacent pairs back to two halves
            values = values.reshape(heads, -1, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        return values

    def _values(self, name: str) -> Floats:
        if name not in self._tensors:
            sys.exit(f"the checkpoint's configuration needs the tensor {name}, which the file lacks")
        tensor = self._tensors[name]
        return np.require(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32, "W")


def main(path: str, checkpoint: str, out: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    tokens = json.load(sys.stdin)
    # Untied, because a file may hold the embedding and the output at different precisions.
    config = transformers.AutoConfig.from_pretrained(checkpoint, tie_word_embeddings=False)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        names = list(kind(config).state_dict())
    weights = FileWeights(path, config)
    state = {name: torch.from_numpy(weights[name]) for name in names}
    model = kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    with torch.no_grad(), Path(out).open("wb") as file:
        np.save(file, model(torch.tensor([tokens]), use_cache=False).logits[0].numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
