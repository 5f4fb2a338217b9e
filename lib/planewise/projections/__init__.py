"""Projections: from data to the plane."""

from planewise.projections.adapters import as_projector, fit_surrogate
from planewise.projections.classic import NoComponentsError, fit_pca
from planewise.projections.projection import PROJECTION_NAMES, Projection, fit_projection
from planewise.projections.projector import EncoderProjector, LinearProjector, Projector
from planewise.projections.umap import UmapProjection, fit_umap, optimize_umap_layout

__all__ = [
    "PROJECTION_NAMES",
    "EncoderProjector",
    "LinearProjector",
    "NoComponentsError",
    "Projection",
    "Projector",
    "UmapProjection",
    "as_projector",
    "fit_pca",
    "fit_projection",
    "fit_surrogate",
    "fit_umap",
    "optimize_umap_layout",
]
