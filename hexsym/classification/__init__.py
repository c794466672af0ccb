"""Image classification: training, inference, evaluation, class maps and clustering."""

import importlib

import lazy_loader

_EXTERNAL_EXPORTS = {
    "train": "hexsym.api",
    "evaluate": "hexsym.api",
    "Predictions": "hexsym.learning.calibration",
    "Descriptor": "hexsym.features.descriptor",
    "write_feature_map": "hexsym.features.feature_maps",
    "extract_features": "hexsym.features.tables",
    "write_features": "hexsym.features.tables",
    "Evaluation": "hexsym.learning.accuracy",
    "TextureMap": "hexsym.segmentation.map_writer",
    "map_likeness": "hexsym.segmentation.similarity_map",
}
"""Released names that other packages define. A lazy_loader stub lists only a package's own."""

_get_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += list(_EXTERNAL_EXPORTS)


def __getattr__(name):
    if name in _EXTERNAL_EXPORTS:
        return getattr(importlib.import_module(_EXTERNAL_EXPORTS[name]), name)
    return _get_export(name)
