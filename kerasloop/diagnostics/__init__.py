"""Tools for looking at a run: its step record, its time, its divergence, plots and tracebacks."""
