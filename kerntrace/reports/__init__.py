"""Internal: figures as text, JSON, plots and table files. Needs no CUDA."""
