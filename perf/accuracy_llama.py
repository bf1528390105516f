"""llama.cpp's logits, through its shared library, with the settings that its own tools default to."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ERROR_LEVEL = 4


# The parameter structures change between releases but begin the same way. They are passed in memory, so room to
# spare at the end does no harm.
class _ModelParameters(ctypes.Structure):
    _fields_ = (("all", c_uint64 * 128),)


class _ContextParameters(ctypes.Structure):
    _fields_ = (("n_ctx", c_uint32), ("n_batch", c_uint32), ("rest", c_uint64 * 128))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")),
    )


_SIGNATURES = {  # the result, then the arguments
    "llama_backend_init": (None,),
    "llama_model_default_params": (_ModelParameters,),
    "llama_context_default_params": (_ContextParameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _ModelParameters),
    "llama_init_from_model": (c_void_p, c_void_p, _ContextParameters),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (POINTER(c_float), c_void_p),
    "llama_free": (None, c_void_p),
    "llama_model_free": (None, c_void_p),
}


def _log_errors(level: int, text: bytes, user_data: int) -> None:
    if level == ERROR_LEVEL:
        sys.stderr.write(text.decode(errors="replace"))


_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)(_log_errors)  # the library keeps its address


def llama_logits(
    library: Path, model_path: Path, tokens: Sequence[int], chunk: int, threads: int
) -> NDArray[np.float32]:
    """The logits after every token, computed `chunk` tokens at a time."""
    llama = ctypes.CDLL(str(library))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(llama, name)
        function.restype, function.argtypes = result, arguments
    llama.llama_log_set(_LOG_CALLBACK, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(model_path), llama.llama_model_default_params())
    if not model:
        raise OSError(f"llama.cpp cannot load {model_path}")
    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_batch = len(tokens), chunk
    context = llama.llama_init_from_model(model, parameters)
    try:
        if not context:
            raise OSError(f"llama.cpp cannot make a context of {len(tokens)} tokens")
        llama.llama_set_n_threads(context, threads, threads)
        logits = np.empty((len(tokens), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))), np.float32)
        for start in range(0, len(tokens), chunk):
            ids = np.array(tokens[start : start + chunk], np.int32)
            wanted = np.ones(len(ids), np.int8)
            if llama.llama_decode(context, _Batch(len(ids), token=ids.ctypes.data, logits=wanted.ctypes.data)):
                raise OSError(f"llama.cpp failed on the tokens from position {start}")
            rows = logits[start : start + chunk]
            rows[:] = np.ctypeslib.as_array(llama.llama_get_logits(context), rows.shape)
        return logits
    finally:
        llama.llama_free(context)
        llama.llama_model_free(model)
