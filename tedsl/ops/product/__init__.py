"""Matrix products, with a file for each algorithm."""
