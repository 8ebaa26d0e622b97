"""The training loop: epochs, blocks, validation, saves and resumes."""
