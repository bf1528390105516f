"""Native glue that Numba cannot express."""
