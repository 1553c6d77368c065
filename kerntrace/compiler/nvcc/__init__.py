"""Internal: stands in for nvcc, with the PTX route between its steps."""
