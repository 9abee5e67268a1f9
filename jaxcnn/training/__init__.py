"""The training loop, losses, metrics, checkpoints and devices."""
