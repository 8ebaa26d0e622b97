"""Tools for looking at a run: plots and tracebacks."""
