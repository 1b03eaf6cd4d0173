"""Recording and reading Minari datasets."""
