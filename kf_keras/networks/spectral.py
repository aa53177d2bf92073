"""Convolution in the Fourier domain, written as matrix products so that it runs in bfloat16.

For a 5 x 5 kernel, it needs 4 to 13 times fewer multiplications for each pair of channels than
direct convolution.
"""

import numpy as np
from keras import layers, ops

from kf_keras.backend import Tensor
from kf_keras.keras_utils.registry import register_class
from kf_keras.networks.transforms import ConvolutionTransforms, convolve_transformed

# A complex product from three real ones: x g = 4/3 Σ Re(x r) Re(g r) / r², summed over these r.
_PHASE_FACTORS = np.exp(1j * np.pi / 3 * np.arange(3))


def _make_fourier_matrix(frequencies: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return exp(2πi f p), with one row for each frequency f and one column for each position p."""
    return np.exp(2j * np.pi * np.outer(frequencies, positions))


def _make_fourier_transforms(height: int, width: int, kernel_size: int) -> ConvolutionTransforms:
    """Return the transforms for images of shape (height, width).

    Each group is one non-negative vertical frequency u, and its two rows are the real and the
    imaginary part. Each horizontal frequency v has three planes, one for each phase factor.
    """
    radius = kernel_size // 2
    # The transform is periodic, so one margin of zeros pads both edges.
    padded_height, padded_width = height + radius, width + radius
    u, v = np.arange(padded_height // 2 + 1), np.arange(padded_width)
    kernel_offsets = np.arange(kernel_size) - radius

    vertical = _make_fourier_matrix(-u / padded_height, np.arange(height))
    vertical = np.stack([vertical.real, vertical.imag], axis=1)
    horizontal = _make_fourier_matrix(-v / padded_width, np.arange(width))[:, None]
    forward = (horizontal * _PHASE_FACTORS[:, None]).reshape(-1, width)
    inverse = (horizontal.conj() / _PHASE_FACTORS[:, None] ** 2).reshape(-1, width)
    inverse = inverse * 4 / (3 * padded_width)
    kernel_transform = np.einsum(
        "ui,vj,t->uvtij",
        _make_fourier_matrix(u / padded_height, kernel_offsets),
        _make_fourier_matrix(v / padded_width, kernel_offsets),
        _PHASE_FACTORS,
    )
    # By conjugate symmetry, u also represents -u, except at zero and at the Nyquist frequency.
    multiplicities = np.where(2 * u % padded_height == 0, 1, 2)[:, None, None]
    return ConvolutionTransforms(
        vertical.reshape(-1, height),
        np.hstack([forward.real, -forward.imag]),
        kernel_transform.real.reshape(-1, kernel_size**2),
        np.hstack([inverse.real, inverse.imag]).T,
        (vertical * multiplicities / padded_height).reshape(-1, height).T,
    )


def convolve_spectral(images: Tensor, kernel: Tensor) -> Tensor:
    """Compute `ops.conv(images, kernel, padding="same")` in the Fourier domain.

    Args:
        images: A tensor of shape (n, height, width, channels).
        kernel: A tensor of shape (size, size, channels, filters), where size is odd.

    Returns:
        A tensor of shape (n, height, width, filters).
    """
    transforms = _make_fourier_transforms(images.shape[1], images.shape[2], kernel.shape[0])
    return convolve_transformed(images, kernel, transforms)


@register_class("SpectralConvolution")
class SpectralConvolution(layers.Conv2D):
    """The paper's 5 x 5 convolution, with "same" padding and no bias or activation.

    The cost of the transforms grows with the image size and the saving with the filter count, so
    large images with few filters use direct convolution. Inference in bfloat16 uses it too, because
    it is equally fast there. The arguments are those of `keras.layers.Conv2D`.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training:
            max_image_size = 2 * self.filters
        else:
            max_image_size = self.filters if self.compute_dtype == "float32" else 0
        if max(inputs.shape[1:3]) <= max_image_size:
            return convolve_spectral(inputs, ops.convert_to_tensor(self.kernel))
        return super().call(inputs)
