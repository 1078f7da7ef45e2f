"""CUDA graphs of work that can be repeated without harm."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor


class GraphPool:
    """Graphs that never run at once, and so share their memory. It ends with the last of them."""

    def __init__(self) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return what replays `work`. Its result lasts until any of the pool's graphs next runs.

        `torch.cuda.graph` would first hand all cached memory back, which is slow to get again.
        """
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # compiles kernels and sets up libraries, which a capture does not allow
            gc.disable()  # nor does it allow another graph to be freed
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
                if was_collecting:
                    gc.enable()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
