"""Two-dimensional convolution, with a file for each algorithm."""
