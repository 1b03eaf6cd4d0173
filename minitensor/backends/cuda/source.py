"""The kernels as one translation unit, headed by the constants that they share with the host."""

from __future__ import annotations

from importlib import resources

from minitensor.backends import dtypes, encoding, ops

THREAD_COUNTS = (64, 128, 256, 512)
DEFAULT_THREADS = 256
WARP = 32
TILE = 32  # the side of a block's share of a matrix product
THIN = 4  # a product with no more rows or columns than this is not tiled
QUEUE_LENGTH = 64
KINDS = tuple(ops.FUNCTIONS)

_FILES = (
    "program.cuh",
    "map.cuh",
    "reduce.cuh",
    "tiles.cuh",
    "matmul.cuh",
    "conv.cuh",
    "pool.cuh",
    "rows.cuh",
    "random.cuh",
    "optimisers.cuh",
    "stage.cu",
    "resident.cu",
)


def resident_blocks(threads: int) -> int:
    """How many blocks the kernels are compiled to fit on one multiprocessor.

    More would hide more latency, and make every grid barrier slower. A thread needs 128 of the
    multiprocessor's 65,536 registers, so a block of 512 fits only once.
    """
    return 2 if threads <= 256 else 1


def _constants(threads: int) -> dict[str, int]:
    constants = {
        "THREADS": threads,
        "RESIDENT_BLOCKS": resident_blocks(threads),
        "WARP": WARP,
        "TILE": TILE,
        "THIN": THIN,
        "QUEUE_LENGTH": QUEUE_LENGTH,
        "MAX_DIMS": encoding.MAX_DIMS,
        "MAX_OPERANDS": encoding.MAX_OPERANDS,
        "DTYPE_COUNT": len(dtypes.ALL),
    }
    # Each of these names stands for its position in its list: FLOAT32, KIND_MAP, MAP_ADD and so on.
    names_by_prefix = {
        "": tuple(dtype.name for dtype in dtypes.ALL),
        "kind_": KINDS,
        "sgd_setting_": ops.SGD_SETTINGS,
        "adam_setting_": ops.ADAM_SETTINGS,
        **{f"{kind}_": functions for kind, functions in ops.FUNCTIONS.items()},
    }
    for prefix, names in names_by_prefix.items():
        for position, name in enumerate(names):
            constants[(prefix + name).upper()] = position
    return constants


def kernel_source(threads: int) -> str:
    lines = ["enum : int {"]
    lines += [f"  {name} = {value}," for name, value in _constants(threads).items()]
    lines.append("};")
    lines.append(f"constexpr unsigned long long RANDOM_STEP = {ops.RANDOM_STEP}ull;")
    for position, multiplier in enumerate(ops.RANDOM_MULTIPLIERS):
        lines.append(f"constexpr unsigned long long RANDOM_MULTIPLIER_{position} = {multiplier}ull;")

    folder = resources.files(__package__) / "kernels"
    for name in _FILES:
        lines.append(f'#line 1 "{name}"')
        lines.append((folder / name).read_text(encoding="ascii"))
    lines.append(f'static_assert(sizeof(Instruction) == {encoding.INSTRUCTION.itemsize}, "see encoding.py");')
    return "\n".join(lines) + "\n"
