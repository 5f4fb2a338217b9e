import pickle
import subprocess
import sys
import threading

import joblib
import numpy as np
import pytest

import planewise as pw
from format1_results import DIRECTORY, compute_outputs, load_inputs
from planewise.storage import FORMAT_VERSION, HEADER_PREFIX

EXPECTED = joblib.load(DIRECTORY.parent / "format1-outputs.joblib")
# A refined grid interpolates the confidence between other pixels than version 0.2.0 did.
del EXPECTED["map-refined"][1]["repainted confidence"]


@pytest.fixture(scope="module")
def samples():
    return load_inputs()


def assert_outputs_equal(stem, result, samples, expected_stem=None):
    inputs, y = samples
    input_type, expected = EXPECTED[expected_stem or stem]
    actual = compute_outputs(stem, result, inputs[input_type], y)
    for name, values in expected.items():
        if values.dtype.kind == "f":  # Networks run in float32, which depends on the BLAS kernel.
            np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], values, err_msg=name)


@pytest.mark.parametrize("path", sorted(DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_load_result_gives_the_outputs_of_format_1_also_after_saving_again(path, samples, tmp_path):
    result = pw.load_result(path)
    assert_outputs_equal(path.stem, result, samples)
    pw.save_result(result, tmp_path / "result")
    assert b"migrations" not in (tmp_path / "result").read_bytes()
    assert_outputs_equal(path.stem, pw.load_result(tmp_path / "result"), samples)


def test_comparison_of_outputs_detects_another_map(samples):
    with pytest.raises(AssertionError):
        assert_outputs_equal("map-pca", pw.load_result(DIRECTORY / "map-svm.joblib"), samples)


@pytest.mark.parametrize("stem", ["map-guided", "map-through", "map-module", "map-compared"])
def test_migrated_map_supports_plots_and_other_models(stem, samples):
    inputs, y = samples
    decision_map, X = pw.load_result(DIRECTORY / f"{stem}.joblib"), inputs[EXPECTED[stem][0]]
    assert decision_map.plot().get_images()
    assert decision_map.explore(layers=["confidence", "boundary"]).html
    assert 0 <= decision_map.quality(X, y).data_consistency <= 1
    constant = decision_map.with_model(
        lambda X: np.tile([0.8, 0.1, 0.1], (len(X), 1)), classes=decision_map.classes
    )
    assert set(constant.labels.ravel()) == {"setosa"}


@pytest.mark.parametrize("stem", ["map-deepview", "explanation-text"])
def test_load_result_reads_a_bare_pickle_of_the_current_version(stem, samples, tmp_path):
    joblib.dump(pw.load_result(DIRECTORY / f"{stem}.joblib"), tmp_path / "result")
    assert_outputs_equal(stem, pw.load_result(tmp_path / "result"), samples)


def test_saved_map_with_a_lambda_loads_in_another_process_without_torch(samples, tmp_path):
    X = samples[0]["array"]
    decision_map = pw.decision_map(lambda X: X[:, 2:] - [3, 0], X, method="pca", resolution=8)
    pw.save_result(decision_map, tmp_path / "map")
    program = (
        "import sys, planewise as pw; labels = pw.load_result(sys.argv[1]).window().labels;"
        "print(labels.tolist(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "map"], text=True)
    assert output.strip() == f"{decision_map.labels.tolist()} False"


def test_load_result_refuses_a_newer_format_without_unpickling_it(tmp_path):
    (tmp_path / "map").write_bytes(b"%s%d\nnot a pickle" % (HEADER_PREFIX, FORMAT_VERSION + 1))
    with pytest.raises(pw.InputError, match=f"format {FORMAT_VERSION + 1}.*Upgrade planewise"):
        pw.load_result(tmp_path / "map")


@pytest.mark.parametrize(
    "content", [b"", b"a,b\n1,2\n", HEADER_PREFIX + b"2\n" + pickle.dumps(np.arange(99))[:-20]]
)
def test_load_result_reports_a_damaged_file(content, tmp_path):
    (tmp_path / "map").write_bytes(content)
    with pytest.raises(pw.InputError, match="is damaged, or is not a saved result"):
        pw.load_result(tmp_path / "map")


def test_load_result_names_a_missing_module(tmp_path):
    (tmp_path / "map").write_bytes(b"cmy_models\nNetwork\n.")
    with pytest.raises(pw.InputError, match=r"cannot be imported.*my_models"):
        pw.load_result(tmp_path / "map")


def test_failed_save_keeps_the_existing_file(tmp_path):
    pw.save_result([1], tmp_path / "result")
    with pytest.raises(pw.InputError, match="cannot be pickled"):
        pw.save_result([np.zeros(10**5), threading.Lock()], tmp_path / "result")
    assert pw.load_result(tmp_path / "result") == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
