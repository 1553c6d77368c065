"""Internal: hooks in a traced process, one file a library. Only these use private names."""
