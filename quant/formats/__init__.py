"""Every tensor type that Pillion runs, by its GGML name."""

from collections.abc import Mapping

from pillion.quant.definition import Format
from pillion.quant.formats import floats, grids, k_quants, linear, nonlinear, ternary

FORMATS: Mapping[str, Format] = {
    each.name: each for family in (floats, linear, k_quants, nonlinear, grids, ternary) for each in family.FORMATS
}
