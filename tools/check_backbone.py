"""Check the published weights: MobileNet against ONNX Runtime, the transformers against outputs
recorded from ``transformers`` 5.27 on PyTorch 2.16.

Needs hexsym[backbone], onnx and onnxruntime, and network access on its first run.
"""

import sys

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

from benchmarks.networks import build_onnx_mobilenet, standardise_images
from hexsym.backbone.clip import encode_tokens
from hexsym.backbone.mobilenet_v3 import MobileNetV3
from hexsym.backbone.registry import BACKBONES, load_text_encoder, load_weights, resolve_checkpoint
from hexsym.images.samples import PHOTO_THEMES, photo

LAYERS = [*MobileNetV3.strides, MobileNetV3.embedding_layer]
IMAGE_REFERENCES = {
    "dinov2": {
        "block5": [1.452, 0.08086, 0.9139, 3.51, 0.9883, -8.033, -0.759, -10.66],
        "head": [-2.111, 0.08915, -2.233, -2.175, 0.2059, 1.971, 0.3074, -2.242],
    },
    "clip": {
        "block5": [0.5339, -0.4906, 0.6534, 0.2915, -0.6487, -3.192, -0.2202, 2.06],
        "head": [0.02921, 0.09671, -0.08658, -0.06635, 0.02305, 0.01601, 0.01524, -0.02216],
    },
}
"""The first eight channels for :func:`draw_test_image`; of a grid, at row 2 and column 3."""
TEXT, TOKEN_IDS = "A dog on a beach", [49406, 320, 1929, 525, 320, 2117, 49407]
TEXT_REFERENCE = [-0.02286, -0.009912, -0.02848, -0.04348, -0.01509, 0.04229, -0.00844, -0.0284]
APPROXIMATE_GELU_TOLERANCE, QUANTISED_TOLERANCE = 0.02, 0.08


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual) - np.ravel(expected)) / np.linalg.norm(expected)


def draw_test_image(size_multiple):
    """Return a batch of one image: an orange disc on coloured stripes."""
    y, x = np.indices((160 - 160 % size_multiple, 224))[..., None]
    stripes = 0.5 + 0.3 * np.sin(x / [9, 14, 23] + y / [31, 11, 7])
    return np.float32([np.where(np.hypot(x - 100, y - 70) < 50, [0.9, 0.3, 0.1], stripes)])


def check_mobilenet():
    tensors = load_file(resolve_checkpoint("mobilenet"))
    reference = build_onnx_mobilenet(tensors, LAYERS)
    photos = np.float32([photo(theme, 0)[:160, :224] for theme in PHOTO_THEMES]) / 255
    for name, weights, tolerance in (
        ("in single precision", dict(MobileNetV3.convert_checkpoint(tensors.get)), 1e-4),
        ("as stored", load_weights("mobilenet").unpack_layers(), QUANTISED_TOLERANCE),
    ):
        errors = []
        for images in photos, photos[:1, :131, :77]:
            outputs = MobileNetV3(weights).forward(images, LAYERS)
            for layer, expected in zip(LAYERS, reference(standardise_images(images)), strict=True):
                errors.append(
                    compute_relative_error(outputs[layer], expected.transpose(0, 2, 3, 1))
                )
        yield f"mobilenet {name}", np.max(errors), tolerance


def check_transformers():
    for name, references in IMAGE_REFERENCES.items():
        architecture = BACKBONES[name]
        image = draw_test_image(architecture.size_multiple)
        with safe_open(resolve_checkpoint(name), "np") as file:
            layers = dict(architecture.convert_checkpoint(file.get_tensor))
        exact = architecture(layers).forward(image, references)
        stored = architecture(load_weights(name).unpack_layers()).forward(image, references)
        for layer, [values] in exact.items():
            channels = (values if values.ndim == 1 else values[2, 3])[:8]
            error = compute_relative_error(channels, references[layer])
            yield f"{name} {layer} in single precision", error, APPROXIMATE_GELU_TOLERANCE
            error = compute_relative_error(stored[layer], values)
            yield f"{name} {layer} as stored", error, QUANTISED_TOLERANCE
    tokenizer, weights = load_text_encoder("clip")
    token_ids = tokenizer.encode(TEXT)
    yield "clip tokenizer", float(token_ids != TOKEN_IDS), 0
    error = compute_relative_error(encode_tokens(weights, token_ids)[:8], TEXT_REFERENCE)
    yield "clip text", error, QUANTISED_TOLERANCE


results = [*check_mobilenet(), *check_transformers()]
for name, error, tolerance in results:
    print(f"{name}: relative error {error:.1e}, tolerance {tolerance:.0e}")
sys.exit(not all(error <= tolerance for _, error, tolerance in results))
