"""Model files: an architecture as data, beside its weights."""
