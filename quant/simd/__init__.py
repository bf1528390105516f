"""The SIMD layer: vector values for Numba kernels, and the only code that knows an instruction set."""
