"""Runners: who collects, who learns, and who waits."""
