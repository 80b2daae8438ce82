"""Training runs: setup, the training loop, checkpoints and metrics."""
