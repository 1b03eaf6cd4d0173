"""Cameras for a MuJoCo environment."""
