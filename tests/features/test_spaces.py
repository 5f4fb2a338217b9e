"""The map algorithms need only the `FeatureSpace` protocol, and no decoding to samples."""

from dataclasses import dataclass

import numpy as np
import pytest

from planewise import DecisionMap, InputError
from planewise.features import FeatureSpace
from planewise.maps.grid import Grid
from planewise.maps.guided import fit_guided_surface
from planewise.models import ClassifierAdapter, adapt_classifier


@dataclass
class CharacterCountSpace(FeatureSpace):
    """Maps strings to character counts, from which they cannot be recovered."""

    classifier: ClassifierAdapter
    feature_count = 3

    def read_inputs(self, X):
        return np.array([[text.count(letter) / 9 for letter in "abc"] for text in X])

    def transform(self, inputs):
        return inputs.copy()

    def synthesize_inputs(self, features):
        return features.copy()

    def with_model(self, model, samples, **options):
        raise NotImplementedError


def test_guided_map_works_in_space_without_inverse_transform():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcd"), 30)) for _ in range(200)]
    space = CharacterCountSpace(
        adapt_classifier(lambda X: X * [3, 3.1, 3.2], rng.random((9, 3)))[0]
    )
    samples = space.read_samples(texts[:150])
    surface = fit_guided_surface(space, samples, 1, 0)
    grid = Grid.from_extent((-0.03, 1.03, -0.03, 1.03), 40)
    decision_map = DecisionMap.from_surface(space, surface, samples, grid, refine=False)
    assert decision_map.quality(texts[150:]).data_consistency > 0.95
    assert np.isfinite(decision_map.through(0).toward_boundary().layer("distance")).all()
    with pytest.raises(InputError, match="feature_layer='input'"):
        decision_map.along(0)
