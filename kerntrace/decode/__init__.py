"""Internal: from a recording's records to warps, events and launches. Needs no CUDA."""
