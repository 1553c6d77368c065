"""The page of `kerntrace report`: its data is made here, and drawn by the scripts beside it."""
