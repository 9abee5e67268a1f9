"""`make accelerator`: checks and timings on a GPU or TPU, with no network and no data set."""
