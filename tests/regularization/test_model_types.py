"""`regularize` adds the KF term to each type of model, and changes nothing else."""

import keras
import numpy as np
import pytest

import kf_keras as kf
from kf_keras.keras_utils.layer_tree import list_all_layers
from tests.regularization import model_builders
from tests.support import fit_model, flatten_weights

pytestmark = pytest.mark.usefixtures("without_grappler")

LORA_BUILDERS = (model_builders.build_with_lora, model_builders.build_hub_text_classifier)


def predict_flattened(model, x):
    outputs = keras.tree.flatten(model.predict(x, verbose=0))
    return np.concatenate([np.ravel(output) for output in outputs])


@pytest.mark.backends
@pytest.mark.filterwarnings("error:KF", "ignore:.*(optimizer|compile)")
@pytest.mark.parametrize("build_model", model_builders.MODEL_BUILDERS)
def test_regularize_adds_only_kf_term(build_model, tmp_path):
    def train_model(weight):
        keras.utils.set_random_seed(0)
        original, x, y = build_model()
        output = "label" if isinstance(y, dict) else None
        model = original if weight is None else kf.regularize(original, None, weight, output=output)
        return original, model, x, fit_model(model, x, y, batch_size=12)

    _, baseline, _, baseline_logs = train_model(None)
    _, zero_weight_model, _, logs = train_model(0.0)
    np.testing.assert_allclose(
        flatten_weights(zero_weight_model), flatten_weights(baseline), rtol=0, atol=1e-6
    )
    assert {name: logs[name] for name in baseline_logs} == pytest.approx(baseline_logs, rel=1e-5)

    original, model, x, logs = train_model(1.0)
    assert np.abs(flatten_weights(model) - flatten_weights(baseline)).max() > 1e-4
    assert 0 < logs["kf_error"] < 10
    assert isinstance(model, kf.KFModel) and isinstance(model, type(original))
    assert not any("call" in vars(layer) for layer in list_all_layers(original))
    assert int(original.optimizer.iterations) == 0

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    stripped = kf.strip(loaded)
    assert type(stripped) is type(kf.strip(model)) is type(original)
    expected = predict_flattened(original, x)
    for variant in (model, loaded, stripped):
        np.testing.assert_allclose(predict_flattened(variant, x), expected, rtol=1e-5, atol=1e-6)
    if build_model not in LORA_BUILDERS:  # Keras merges the LoRA factors into the saved kernel.
        for variant in (loaded, stripped):
            np.testing.assert_array_equal(flatten_weights(variant), flatten_weights(original))
    (expected_layer,), (actual_layer,) = model.kf_layers, loaded.kf_layers
    assert actual_layer.layer_path == expected_layer.layer_path
    assert actual_layer.is_input == expected_layer.is_input
    np.testing.assert_array_equal(actual_layer.get_weights(), expected_layer.get_weights())

    for source, target in [(model, baseline), (train_model(None)[0], loaded)]:
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_allclose(
            predict_flattened(target, x), predict_flattened(source, x), rtol=1e-5, atol=1e-6
        )
