"""Internal: from decoded events to a Perfetto trace's tracks and packets. Needs no CUDA."""
