"""Internal: the PTX route, which puts probes into a module before it is assembled."""
