"""Picks a model's files, by their names, from those of a folder or a hub repository."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from pillion.engine.errors import ModelError
from pillion.engine.model.shards import shard_names

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"

# About four bits a weight suit a laptop best; failing that, the smallest type that is no coarser.
_DEFAULT_TYPES = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "MXFP4_MOE", "MXFP4", "NVFP4"),
    *("Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "BF16", "F16", "FP16", "F32"),
)
_TYPE = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X*[SML]))+|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_COMPANION = re.compile(r".*mmproj.*|(?:mtp|\.).*|(?:.*[-_.])?imatrix(?:_\w+)?\.gguf", re.IGNORECASE)
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")


def list_folder(folder: Path) -> list[str]:
    """The folder's files, and the GGUF files one level down, where repositories keep each type's shards."""
    paths = [*folder.iterdir(), *folder.glob("*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def choose_gguf(files: Collection[str], wanted: str, source: str) -> list[str]:
    """The shards of the model whose type or file name is `wanted`, or of the default one. Empty if there is no GGUF."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _COMPANION.fullmatch(PurePosixPath(file).name):
            shards = shard_names(file)
            models[shards[0]] = shards
    if not models:
        return []
    for label in [wanted.upper()] if wanted else _DEFAULT_TYPES:
        if matches := _matching(models, label):
            break
    else:
        if wanted or len(models) > 1:
            types = ", ".join(sorted({_type_of(file) or file for file in models}))
            raise ModelError(f"{source} has no {wanted or 'default'} model; add ':TYPE' with one of {types}")
        matches = list(models)
    if len({_without_shard_number(file) for file in matches}) > 1:
        raise ModelError(f"{source} has several such models; add ':FILE' with one of {', '.join(matches)}")
    return _complete(min((models[file] for file in matches), key=len), files, source)


def weight_files(files: Collection[str]) -> list[str]:
    """The names of all of a checkpoint's safetensors files, present or not. Empty if there is no checkpoint."""
    first = min(filter(_WEIGHTS.fullmatch, files), key=len, default=None)
    return shard_names(first) if first else []


def checkpoint_files(files: Collection[str], source: str) -> list[str]:
    """The files that conversion reads."""
    weights = weight_files(files)
    if not weights:
        raise ModelError(f"{source} holds neither a GGUF model nor model.safetensors")
    optional = [name for name in (TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE) if name in files]
    return _complete([CONFIG, TOKENIZER, *optional, *weights], files, source)


def _complete(needed: list[str], files: Collection[str], source: str) -> list[str]:
    if missing := next((name for name in needed if name not in files), None):
        raise ModelError(f"{source} lacks the file {missing}")
    return needed


def _matching(files: Collection[str], label: str) -> list[str]:
    def labelled(labels: Iterable[str]) -> list[str]:
        return [file for file, each in zip(files, labels, strict=True) if each == label]

    return (
        labelled(file.upper() for file in files)
        or labelled(PurePosixPath(file).name.upper() for file in files)
        or labelled(_type_of(file) for file in files)
        or labelled(_type_of(file).removeprefix("UD-") for file in files)  # Unsloth's mixes
    )


def _type_of(file: str) -> str:
    types: list[str] = _TYPE.findall(file.upper())
    return types[-1] if types else ""


def _without_shard_number(file: str) -> str:
    """Some repositories hold one model both whole and split."""
    return re.sub(r"-00001-of-\d{5}", "", PurePosixPath(file).name)
