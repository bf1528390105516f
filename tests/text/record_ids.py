"""Records llama.cpp's token ids for the tokenizer tests: `python -m tests.text.record_ids PATH/TO/llama-tokenize`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from pillion.engine.model import resolve
from tests.support.vocabularies import vocabulary

RECORDED = Path(__file__).with_name("llama_cpp_ids.json")
TEXT = (
    "It's I'LL we'Ve x'd HTTPServer camelCase ÉCOLEécole Привет, МИР! cafe\u0301s नमस्ते שָׁלוֹם สวัสดี 你好世界。"
    "こんにちは 한국어 😀👨\u200d👩\u200d👧🇩🇪 1234567 3.14 ٣٤½² a1b22\n"
    "def f(x):\n    return x['a']//2  # <b>x</b>\r\n\r\n\t\tif (y) {\n/ z; }\n\n\n"
    "a  b   \n  c\u00a0\u00a0d\u3000e\x0b\x85 <finish>x<start> y<user>z whole   "
)
_SPLITTERS = ("gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "dbrx", "tekken", "deepseek-coder")
_COMMON = {"text": TEXT, "controls": ["<start>", "<finish>"], "user_defined": ["<user>"]}
VOCABULARIES = {
    **{pre: vocabulary("gpt2", pre=pre, words=[" whole"], **_COMMON) for pre in _SPLITTERS},
    "sentencepiece": vocabulary("llama", words=["▁▁▁", "def", "▁ret"], **_COMMON),
    "sentencepiece, no prefix": vocabulary("llama", add_space_prefix=False, **_COMMON),
    "gemma4": vocabulary("gemma4", pre="gemma4", words=["\n\n\n"], add_bos_token=False, **_COMMON),
}


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        add = {str: writer.add_string, int: writer.add_uint32, bool: writer.add_bool, list: writer.add_array}
        add[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(program):
    def entry(name, model):
        command = [program, "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable"]
        ids = [json.loads(subprocess.check_output(command + extra)) for extra in ([], ["--no-parse-special"])]
        return f"{json.dumps(name)}: {json.dumps(ids, separators=',:')}"

    with tempfile.TemporaryDirectory() as folder:
        model, text = Path(folder, "vocabulary.gguf"), Path(folder, "text")
        text.write_bytes(TEXT.encode())
        lines = [entry("SmolLM2", resolve("HuggingFaceTB/SmolLM2-135M-Instruct"))]
        for name, metadata in VOCABULARIES.items():
            write_vocabulary(model, metadata)
            lines.append(entry(name, model))
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
