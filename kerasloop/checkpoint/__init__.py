"""Checkpoints: their options, their format, what they hold, and their files."""
