"""The calling thread's current stream, according to the libraries that the script has imported."""

from __future__ import annotations

import sys


def current_streams() -> list[tuple[int, int]]:
    """Give each library's current device and stream. It would start CUDA, if nothing has yet."""
    streams = []
    if cuda := getattr(sys.modules.get("cupy"), "cuda", None):
        streams.append((cuda.runtime.getDevice(), cuda.get_current_stream().ptr))
    if (cuda := getattr(sys.modules.get("torch"), "cuda", None)) and cuda.is_initialized():
        stream = cuda.current_stream()
        streams.append((stream.device_index, stream.cuda_stream))
    # A library that was left on its default stream is not the one that is being used.
    return list(dict.fromkeys([each for each in streams if each[1]] or streams))
