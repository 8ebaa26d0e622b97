"""Several optimizers on one model."""
