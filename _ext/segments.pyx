# cython: language_level=3, boundscheck=False, wraparound=False
"""Runs the segments of a step one after another without the GIL."""

from libc.stdint cimport int64_t

ctypedef int64_t (*Entry)(int64_t) noexcept nogil


def run_segments(const int64_t[:, ::1] segments):
    """Calls each (entry point, argument) row in turn; stops at the first nonzero status and returns it."""
    cdef int64_t status = 0
    cdef Py_ssize_t index
    with nogil:
        for index in range(segments.shape[0]):
            status = (<Entry>segments[index, 0])(segments[index, 1])
            if status:
                break
    return status
