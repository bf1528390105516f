"""Kernels for every operator but the matrix products. A row kernel takes tokens as its units of work."""
