"""Scripts that know nothing of kerntrace. Each prints a digest of its results."""
