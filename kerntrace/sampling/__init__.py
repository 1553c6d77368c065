"""Internal: which launches get their probes, in `kerntrace run` and in a capture with a budget."""
