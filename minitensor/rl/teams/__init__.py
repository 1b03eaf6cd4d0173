"""Training the agents of a PettingZoo environment."""
