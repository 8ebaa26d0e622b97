"""Reading batches from whatever the user has."""
