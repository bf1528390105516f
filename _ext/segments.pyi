import numpy as np
from numpy.typing import NDArray

def run_segments(segments: NDArray[np.int64]) -> int: ...
