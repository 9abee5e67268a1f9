"""Looking at a model: its summary, its activations, attribution, plots and speed."""
