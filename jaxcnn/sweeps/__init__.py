"""Sweeps: search spaces, groups of trials, and their results."""
