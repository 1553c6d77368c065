"""Internal: figures from decoded events. It prints nothing, and needs no CUDA."""
