"""The metrics behind the verdicts on decision maps, each with a control."""

import numpy as np
import pandas as pd
import pytest

import planewise as pw
from definitions import load_definitions
from planewise.book import scoreboard

SIDE = 40
U, V = (np.indices((SIDE, SIDE)) + 0.5) / SIDE
PLANE = np.stack([U, V, np.full_like(U, 0.5)], axis=-1)
VOXELS = (np.indices((SIDE,) * 3) + 0.5) / SIDE


@pytest.fixture(scope="module")
def surfaces():
    return load_definitions("surfaces")


def load_sample(chapter, name, n_samples):
    return chapter.sample_dataset(pw.load_dataset(name), n_samples)


def test_sample_dataset_scales_and_stratifies():
    X, y = load_sample(load_definitions("round-trip"), "iris", 60)
    assert X.min() >= 0 and X.max() <= 1 and set(pd.Series(y).value_counts()) == {20}


def test_linear_round_trip_reduces_intrinsic_dimension_to_two():
    chapter = load_definitions("round-trip", n_neighbors=60)
    wine = load_sample(chapter, "wine", 178)
    linear, data = (chapter.measure_round_trip(wine, method) for method in ("pca", "data"))
    assert linear["estimate"].mean == 2 and linear["variance lost"] > 0.3
    assert data["estimate"].mean > 8 and data["variance lost"] == 0


def test_changing_threshold_or_n_neighbors_reuses_cached_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANEWISE_CACHE", str(tmp_path))
    for name, n_neighbors in [("round-trip", 60), ("round-trip", 20), ("pixels", 30)]:
        chapter = load_definitions(name, n_neighbors=n_neighbors, threshold=n_neighbors / 100)
        chapter.build_paper_map(*load_sample(chapter, "wine", 178), "pca", 20, 0)
    assert len(list(tmp_path.glob("results/*.lock"))) == 2, "one model and one map"


def test_compute_claim_metrics_returns_ratio_and_difference():
    columns = {"data": [10, 10], "dbm": [2, 9], "sdbm": 2, "deepview": [4, 3]}
    claims = load_definitions("round-trip").compute_claim_metrics(pd.DataFrame(columns, ["a", "b"]))
    dbm_claims = claims.xs("dbm", level="method")[["share kept", "lead of deepview"]]
    assert dbm_claims.to_numpy().tolist() == [[0.2, 2], [0.9, -6]]
    assert claims.xs("sdbm", level="method")["lead of deepview"].tolist() == [2, 1]


def test_ratio_to_expected_dimension_uses_nearest_value_of_range():
    dimension = pd.DataFrame(
        {"data": {"blobs100": 66, "har": 54, "mnist": 66, "iris": 3}, "dbm": 2}
    )
    claims = load_definitions("round-trip").compute_claim_metrics(dimension)
    ratios = claims["ratio to expected dimension"].dropna().xs("data", level="method")
    assert ratios.to_dict() == {"blobs100": 0.66, "har": 1, "mnist": 2}


def test_sample_distance_is_zero_only_for_samples_on_the_surface():
    chapter = load_definitions("round-trip")
    X, y = load_sample(chapter, "iris", 150)
    planar, solid = (
        chapter.measure_sample_distance((X[:, columns], y), "pca")["sample distance"]
        for columns in ([0, 1, 1], [0, 1, 2])
    )
    assert planar < 1e-4 < 0.02 < solid


def test_marchenko_pastur_law_predicts_gaussian_estimate():
    chapter = load_definitions("round-trip")
    few, many = map(chapter.estimate_gaussian_dimension, (120, 500))
    assert all(abs(result["simulated"] - result["predicted"]) < 1.5 for result in (few, many))
    assert few["predicted"] < 70 < 85 < many["predicted"]
    gaussian = np.random.default_rng(0).normal(size=(120, 100))
    assert few["simulated"] == pw.local_dimension(gaussian).mean


def test_estimator_distinguishes_surface_from_higher_dimensional_controls():
    measure_control = load_definitions("pixels", n_neighbors=60).measure_control
    assert measure_control("linear")["dimension"] == pytest.approx(2, abs=0.01)
    assert (
        measure_control("space-filling")["dimension"] > 2.5 < measure_control("noisy")["dimension"]
    )


def test_summarize_pixels_detects_excess_dimension_near_samples():
    chapter = load_definitions("pixels", resolution=30, n_neighbors=20)
    images = chapter.compute_images(load_sample(chapter, "iris", 150), "pca")
    planar = chapter.summarize_pixels(images)
    assert (planar["dimension"], planar["share at two"], planar["excess near samples"]) == (2, 1, 0)
    distance = chapter.KDTree(images["embedding"]).query(images["points"])[0]
    with_peaks = images | {"cumulative": np.where(distance < np.quantile(distance, 0.1), 5, 2)}
    result = chapter.summarize_pixels(with_peaks)
    assert result["highest"] == 5 and result["excess near samples"] == pytest.approx(3, abs=0.1)
    assert result["pixels at highest"] == 900 - result["pixels at lowest"] == 90


def test_score_filaments_distinguishes_edges_from_halos_around_samples():
    chapter = load_definitions("pixels")
    embedding = np.array([[0.1, 0.1], [0.9, 0.1], [0.5, 0.9]])
    pixels = PLANE[..., :2].reshape(-1, 2)
    x, y = pixels.T
    lines = np.min(np.abs([y - 0.1, 2 * x - y - 0.1, 2 * x + y - 1.9]), axis=0)
    halos, _ = chapter.KDTree(embedding).query(pixels)
    assert chapter.score_filaments(embedding, pixels, lines)["lead of edges"] > 0.2
    assert chapter.score_filaments(embedding, pixels, halos)["lead of edges"] < -0.1


@pytest.mark.parametrize(("tilt", "angle"), [(0, 90), (1, 45)])
def test_measure_intersection_returns_angle_and_distance(surfaces, tilt, angle):
    zones = (VOXELS[0] - 0.5 + tilt * (VOXELS[2] - 0.5) > 0).astype(int)
    result = surfaces.measure_intersection(PLANE, (U > 0.5).astype(int), zones)
    assert result["angle"] == pytest.approx(angle, abs=5) and result["gap"] < 1 / SIDE
    assert surfaces.measure_intersection(PLANE, (U > 0.9).astype(int), zones)["gap"] > 0.2


def test_geometric_metrics_distinguish_simple_from_complex_shapes(surfaces):
    straight, checkered = (U > 0.5).astype(int), ((U * 10 // 1 + V * 10 // 1) % 2).astype(int)
    assert surfaces.compute_roughness(straight) < 0.01 < 0.1 < surfaces.compute_roughness(checkered)
    assert surfaces.count_zones(straight) == 2
    assert surfaces.count_zones((np.abs(U - 0.5) < 0.2).astype(int)) == 3
    assert surfaces.count_first_class_components((np.abs(U - 0.5) < 0.2).astype(int)) == 2
    assert surfaces.count_first_class_components((np.abs(U - 0.5) > 0.2).astype(int)) == 1
    wavy = PLANE + np.sin(30 * U)[..., None] * [0, 0, 0.1]
    assert surfaces.compute_curvature(PLANE) < 0.01 < 1 < surfaces.compute_curvature(wavy)
    parallel, orthogonal = (
        surfaces.find_true_boundary((VOXELS[axis] > 0.5).astype(int)) for axis in (2, 0)
    )
    assert surfaces.compute_boundary_coverage(parallel, PLANE.reshape(-1, 3)) == 1
    assert surfaces.compute_boundary_coverage(orthogonal, PLANE.reshape(-1, 3)) == pytest.approx(
        0.1, abs=0.02
    )


def test_summarize_scenes_ranks_smoothness_and_compares_with_deepview(surfaces):
    rows = [
        {"dataset": "iris", "method": method, "classifier": classifier, "parts": 3, "true parts": 2}
        | {"roughness": sign * (classifier in surfaces.ROUGH_CLASSIFIERS), "crumpling": size}
        | {"sample distance": 1 / size, "boundary reached": 0.1}
        | {"dimension": 3 if (method, classifier) == ("dbm", "knn") else 2}
        for method, sign, size in [("dbm", 1, 3), ("sdbm", 1, 0.5), ("deepview", -1, 2)]
        for classifier in surfaces.CLASSIFIERS
    ]
    result = surfaces.summarize_scenes(pd.DataFrame(rows)).loc["iris"]
    assert result["smoothness ranked"].tolist() == [1, 1, 0]
    assert result["highest dimension"].tolist() == [3, 2, 2]
    # DeepView exceeds the mean of the other two, but DBM exceeds DeepView.
    assert result["crumpling over deepview"].tolist() == [1.5, 0.25, 1]
    assert result.loc["sdbm", "sample distance over deepview"] == 4


def test_scene_table_holds_the_plotted_surface_and_samples():
    chapter = load_definitions("surfaces", voxels=10, resolution=20)
    keys = {"method": "pca", "dataset": "blobs", "classifier": "logistic"}
    scene = chapter.build_scene(**keys)
    parts = chapter.cubes.tabulate_scenes(pd.DataFrame([keys | scene])).groupby("kind")
    surface = parts.get_group("surface")[["x", "y", "z"]].to_numpy().reshape(30, 30, 3)
    np.testing.assert_allclose(surface, scene["geometry"]["surface"][::2, ::2], atol=1e-3)
    assert parts.get_group("sample")["class_index"].value_counts().tolist() == [100] * 6


def test_fit_model_calibrates_svm_probabilities(surfaces):
    X, y = surfaces.sample_dataset(surfaces.load_3d_dataset("iris", "last"), 100)
    confidence = surfaces.fit_model("svm", X, y, 0).predict_proba(X).max(axis=1)
    assert confidence.min() < 0.7 < 0.95 < confidence.max()


@pytest.mark.parametrize("n_features", [1, 3, 10])
def test_zone_is_hit_only_by_a_query_inside_it(n_features):
    chapter = load_definitions("steering")
    center = np.zeros((1, 10))
    zones = chapter.sample_zone_centers(center, n_features, np.random.default_rng(0))
    assert ((zones != 0).sum(axis=1) == n_features).all() and zones.any(axis=0).all()
    distances = np.linalg.norm(zones, axis=1)
    assert 4 <= distances.min() < 4.5 and 7.5 < distances.max() <= 8
    assert chapter.is_zone_hit(zones, zones + 0.6).all()
    assert not chapter.is_zone_hit(zones, center).any()


def test_mean_difference_flips_predictions_only_with_enough_features():
    one, all_four = (
        load_definitions("steering", k=k).score_mean_difference("iris") for k in (1, 4)
    )
    assert min(row["after"] for row in all_four) > 0.8 > min(row["after"] for row in one)


@pytest.mark.parametrize(
    ("dataset", "method", "tolerance"),
    [
        ("blobs10", "data", 1e-3),
        ("blobs30", "data", 1e-3),
        pytest.param("blobs10", "sdbm", 0.1, marks=pytest.mark.slow),
    ],
)
def test_round_trip_dimension_matches_recording(dataset, method, tolerance):
    """Allow a wider tolerance for a network, whose training depends on the processor."""
    condition = f"dataset == '{dataset}' and method == '{method}' and metric == 'dimension'"
    recorded = scoreboard.load_recorded_measures().query(
        f"source == 'maps-table2' and seed == 0 and {condition}"
    )
    chapter = load_definitions("round-trip")
    dimension = chapter.measure_round_trip(load_sample(chapter, dataset, 5000), method)[
        "estimate"
    ].mean
    assert dimension == pytest.approx(recorded["value"].item(), abs=tolerance)
