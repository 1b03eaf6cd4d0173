"""Training in many processes: over MPI, or on one machine without it."""
