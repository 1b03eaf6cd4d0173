"""A trained policy on its own, and its exports."""
