"""The built-in agents, a file for each."""
