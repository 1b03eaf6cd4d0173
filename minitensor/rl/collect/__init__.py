"""Collectors: they step environments with an actor, and hand the steps out in a fixed order."""
