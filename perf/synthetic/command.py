"""The `synthetic` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from perf.synthetic import MATRIX_TYPES, SHAPES, write_model


def synthetic(
    shape: Annotated[str, Argument(help=f"One of {', '.join(SHAPES)}.")],
    out: Annotated[Path, Argument(help="The GGUF file to write.", dir_okay=False)],
    layers: Annotated[int | None, Option(help="The number of layers, if not the shape's own.", min=1)] = None,
    matrix_type: Annotated[str, Option("--type", help="One type for every matrix, if not the shape's own mix.")] = "",
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Write a model with random weights. It is good for timing and testing; its text is noise."""
    if shape not in SHAPES:
        raise BadParameter(f"the shapes are {', '.join(SHAPES)}")
    if matrix_type and matrix_type.upper() not in MATRIX_TYPES:
        raise BadParameter(f"the types are {', '.join(MATRIX_TYPES)}")
    sizes = replace(SHAPES[shape], layers=layers or SHAPES[shape].layers)
    if sizes.shared_kv_layers and sizes.layers < SHAPES[shape].layers:
        raise BadParameter(f"{shape} needs at least {SHAPES[shape].layers} layers")
    write_model(out, sizes, matrix_type.upper(), seed)
