"""Observations, actions and steps as arrays."""
