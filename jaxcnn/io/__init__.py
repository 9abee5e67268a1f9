"""Files: their format, atomic writes, weights and exported programs."""
