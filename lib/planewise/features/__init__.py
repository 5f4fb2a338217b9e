"""Feature spaces: conversion between a user's samples and one numeric matrix."""

from planewise.features.encoder import (
    IndicatorSchema,
    TableEncoder,
    flatten_samples,
    is_numeric_table,
)
from planewise.features.extraction import extract_features
from planewise.features.hidden import HiddenSpace, fit_feature_space
from planewise.features.scaling import scale_min_max
from planewise.features.spaces import FeatureSpace, InputSpace, Samples, require_input_space

__all__ = [
    "FeatureSpace",
    "HiddenSpace",
    "IndicatorSchema",
    "InputSpace",
    "Samples",
    "TableEncoder",
    "extract_features",
    "fit_feature_space",
    "flatten_samples",
    "is_numeric_table",
    "require_input_space",
    "scale_min_max",
]
