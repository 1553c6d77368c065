"""Internal: the .ktrace file, as it is written, read and merged. Needs no CUDA."""
