"""Local intrinsic dimension of samples, and of a map's pixels."""

from planewise.dimension.local import (
    BAND_HEIGHT,
    Estimator,
    LocalDimension,
    estimate_grid_dimension,
    local_dimension,
)

__all__ = [
    "BAND_HEIGHT",
    "Estimator",
    "LocalDimension",
    "estimate_grid_dimension",
    "local_dimension",
]
