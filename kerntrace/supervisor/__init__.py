"""Internal: the `kerntrace run` process, which owns the rings and writes the recording."""
