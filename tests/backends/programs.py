def program_of(captured):
    """The Program of a captured function that has one recording."""
    (replay,) = captured._replays.values()
    return replay.program
