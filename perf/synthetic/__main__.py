"""Writes a GGUF model with random weights. It is good for timing and testing; its text is noise."""

import argparse
from dataclasses import replace
from pathlib import Path

from perf.synthetic import MATRIX_TYPES, SHAPES, write_model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.synthetic", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="the number of layers, if not the shape's own")
    parser.add_argument("--type", choices=MATRIX_TYPES, help="one type for every matrix, if not the shape's own mix")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    if options.layers is not None:
        if options.layers <= shape.shared_kv_layers:
            parser.error(f"{options.shape} needs at least {shape.shared_kv_layers + 1} layers")
        shape = replace(shape, layers=options.layers)
    try:
        write_model(options.out, shape, options.type, options.seed)
    except OSError as error:
        parser.exit(1, f"cannot write {options.out}: {error.strerror}\n")


if __name__ == "__main__":
    main()
