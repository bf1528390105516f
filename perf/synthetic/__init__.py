"""GGUF models with random weights: real shapes for timing, tiny ones for tests. Their text is noise."""

from perf.synthetic.blocks import MATRIX_TYPES
from perf.synthetic.model import write_model
from perf.synthetic.shapes import SHAPES, Shape

__all__ = ["MATRIX_TYPES", "SHAPES", "Shape", "write_model"]
