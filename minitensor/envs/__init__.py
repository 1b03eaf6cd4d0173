"""Environments: making, stepping and evaluating them."""
