"""Features that are specific to KerasHub tasks. These tests download nothing."""

import numpy as np
import pytest

import kf_keras as kf
from kf_keras.bridge import LayerFeatures
from tests.regularization.model_builders import (
    build_hub_image_classifier,
    build_hub_text_classifier,
)
from tests.support import fit_model, to_numpy

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("build_model", [build_hub_image_classifier, build_hub_text_classifier])
def test_save_to_preset_works_with_and_without_strip(build_model, tmp_path):
    original, x, y = build_model()
    model = kf.regularize(original)
    logs = fit_model(model, x, y, validation_data=(x, y))
    assert {"kf_error", "val_sparse_categorical_accuracy"} <= logs.keys()
    for name, variant in {"stripped": kf.strip(model), "regularized": model}.items():
        variant.save_to_preset(str(tmp_path / name))
        loaded = type(original).from_preset(str(tmp_path / name))
        assert type(loaded) is type(original)
        expected = original.predict(x, verbose=0)
        np.testing.assert_allclose(loaded.predict(x, verbose=0), expected, atol=1e-5)


def test_kf_term_trains_lora_enabled_after_regularize():
    original, x, y = build_hub_text_classifier(use_lora=False)
    model = kf.regularize(original)
    model.backbone.enable_lora(2)
    model.compile("sgd", lambda y, logits: 0 * logits[:, 0])
    fit_model(model, x, y)
    lora_factors = [
        to_numpy(weight) for weight in original.trainable_weights if weight.name == "lora_kernel_b"
    ]
    assert lora_factors and np.any(lora_factors[-1] != 0)


def test_layer_features_and_diagnostics_apply_preprocessor():
    original, x, y = build_hub_image_classifier()
    model = kf.regularize(original)
    diagnostics = kf.KFDiagnostics(x, y)
    fit_model(model, x, y, callbacks=[diagnostics])
    expected = to_numpy(original.pooler(original.backbone(original.preprocessor(x))))
    np.testing.assert_allclose(LayerFeatures(model).transform(x), expected, atol=1e-5)
    assert len(diagnostics.history["pooler"]["kf_error"]) == 2


def test_fit_accepts_balanced_dataset_of_strings():
    import tensorflow as tf

    original, x, y = build_hub_text_classifier()
    batches = kf.data.balanced_dataset(tf.data.Dataset.from_tensor_slices((x, y)), 4)
    assert fit_model(kf.regularize(original), batches)["kf_scored"] == 1
