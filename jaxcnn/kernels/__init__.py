"""Arrays in, arrays out: convolution, pooling, normalisation and masks."""
