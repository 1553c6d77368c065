"""What `import kerntrace` gives. It runs in the user's own process."""
