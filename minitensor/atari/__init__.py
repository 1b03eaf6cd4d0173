"""An Atari 2600, as Python functions that Numba compiles for the CPU or for CUDA.

The sources are the Stella Programmer's Guide (Wright, 1979), the TIA Hardware Notes (Towers, 2003), and the
data sheets of the 6502 and the 6532. Where the Arcade Learning Environment (ALE) behaves differently, it is
followed, so that games play alike on both. The cartridges in tests/atari show those differences.
"""
