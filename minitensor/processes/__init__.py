"""Worker processes, signals, shared memory and MPI. Nothing here knows of reinforcement learning."""
