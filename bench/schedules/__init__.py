"""`pl` kernels with the schedules of the vendor's published timings. Sizes are whole numbers of tiles."""

import pto_inductor.language as pl

MATRIX = [pl.DYNAMIC, pl.DYNAMIC]


def tile(shape, dtype, space=pl.MemorySpace.Vec, **more):
    """With a static valid shape, as the published kernels' loops are flat."""
    return pl.TileType(shape=shape, dtype=dtype, target_memory=space, **{"valid_shape": shape, **more})


def ids(first, count):
    return list(range(first, first + count))
