"""Records what transformers and llama.cpp compute for the small seeded models of `cases.py`.

Run it from the repository's root, with a Python that has torch, transformers and what llama.cpp's converter needs:

    python -m tests.families.record LLAMA_CPP_SOURCE LIBLLAMA [CASE ...]

Each case becomes one archive in `recordings/`: the converter's GGUF file, the tokens, and both sets of logits.
"""

import argparse
import json
import sys
import tempfile
import zlib
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from perf.accuracy_llama import llama_logits
from tests.families.cases import BASE, CASES, RECORDINGS, TOKENS, VOCABULARY_SIZE

# A backend's rounding must not be able to change which experts a token gets.
SMALLEST_ROUTING_MARGIN = 0.005
SEEDS = 500


def randomise(model, seed):
    """Values lie on a coarse grid, which every float type holds exactly and which compresses well."""
    for name, tensor in model.state_dict().items():
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if tensor.ndim > 1:
            step = 2.0 ** np.round(np.log2(0.7 / tensor.shape[-1] ** 0.5))
            values = random.integers(-2, 3, tensor.shape) * step
        else:
            centre = -2 if name.endswith("A_log") else float((tensor == 1).all())
            values = centre + random.integers(-16, 17, tensor.shape) / 32
            if name.endswith("q_norm.weight") and model.config.model_type == "gemma4_text":
                values /= 4  # its attention has no scale, and a saturated softmax would hide mistakes
            if name.endswith("router.scale"):
                values *= 8  # it is divided by the root of the model's width
        tensor.copy_(torch.from_numpy(values))


class RoutingMargin(torch.overrides.TorchFunctionMode):
    """Finds the smallest gap in logits between an expert that was picked and one that was not."""

    smallest = float("inf")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            scores, used = args[0], result.indices.shape[-1]
            ranked = (scores.log() if (scores >= 0).all() else scores).sort(descending=True).values
            self.smallest = min(self.smallest, float((ranked[..., used - 1] - ranked[..., used]).min()))
        return result


@torch.no_grad()
def run_transformers(case, tokens):
    """The model and its logits, for the first seed whose routing is clear."""
    config = transformers.AutoConfig.for_model(case.model_type, **deepcopy(BASE | case.config))
    for seed in range(SEEDS):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        randomise(model, seed)
        with RoutingMargin() as margin:
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        if margin.smallest >= SMALLEST_ROUTING_MARGIN:
            return model, logits
    raise RuntimeError("no seed gives clear routing; give the router larger logits")


def add_prediction_block(checkpoint, config):
    """transformers drops the multi-token prediction block that real checkpoints have, so one is made up."""
    tensors = load_file(checkpoint)
    layer = f"layers.{config.layer_types.index('full_attention')}."
    block = {f"mtp.layers.0.{name.split(layer)[1]}": value.clone() for name, value in tensors.items() if layer in name}
    block["mtp.fc.weight"] = torch.ones(config.hidden_size, 2 * config.hidden_size)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        block[f"mtp.{name}.weight"] = torch.ones(config.hidden_size)
    save_file(tensors | block, checkpoint)


def convert(case, model, folder):
    """llama.cpp's converter, except that the file gets no tokenizer."""
    import conversion
    import gguf

    model.save_pretrained(folder)
    if "mtp_num_hidden_layers" in case.config:
        add_prediction_block(folder / "model.safetensors", model.config)
    vocabulary = {"model": {"vocab": list(range(VOCABULARY_SIZE))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts its entries

    path = folder / "model.gguf"
    kind = conversion.get_model_class(type(model).__name__)
    # The case's own spelling wins, as in published checkpoints: transformers renames some values when it saves.
    config = json.loads((folder / "config.json").read_text()) | deepcopy(case.config)
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, path, hparams=config, eager=True, **case.converter_options)

    def set_vocab():
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(VOCABULARY_SIZE)

    converter.set_vocab = set_vocab
    converter.write()
    return path


def record(name, library):
    case = CASES[name]
    tokens = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=TOKENS).tolist()
    model, expected = run_transformers(case, tokens)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "tiny"  # the converter writes the folder's name into the file
        path = convert(case, model, folder)
        peer = llama_logits(library, path, tokens, chunk=TOKENS, threads=1)
        file = np.fromfile(path, np.uint8)
    np.savez_compressed(RECORDINGS / name, gguf=file, tokens=tokens, transformers=expected, llama_cpp=peer)
    print(f"{name}: logits of spread {expected.std():.2f}; the references differ by {abs(peer - expected).max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("library", type=Path, help="the libllama built from it")
    parser.add_argument("cases", nargs="*", default=list(CASES), help="by default, all")
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.source / "gguf-py"), str(arguments.source)]
    torch.set_num_threads(1)
    RECORDINGS.mkdir(exist_ok=True)
    for name in arguments.cases:
        record(name, arguments.library)


if __name__ == "__main__":
    main()
