"""The training loop, losses, sweeps, checkpoints and devices."""
