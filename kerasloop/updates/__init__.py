"""Several optimizers on one model, and the step that runs them."""
