"""A network or a policy as a file that runs without minitensor."""
