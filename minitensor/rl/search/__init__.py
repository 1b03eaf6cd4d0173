"""Many runs that look for good settings: a population, and a search with Optuna."""
