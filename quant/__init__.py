"""Block formats, the SIMD layer and the matrix kernels."""
