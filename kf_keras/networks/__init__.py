"""The paper's networks as ordinary Keras models. `regularize` adds KF to their named layers."""

from kf_keras.networks.cnn import paper_cnn
from kf_keras.networks.wrn import wide_resnet

__all__ = ["paper_cnn", "wide_resnet"]
