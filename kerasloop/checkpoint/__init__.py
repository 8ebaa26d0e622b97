"""Saving a run, and going on from there."""
