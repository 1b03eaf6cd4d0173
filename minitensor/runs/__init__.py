"""A run's folder: its settings, metrics, checkpoint and plots."""
