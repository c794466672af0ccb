"""Anomaly detection and localisation, trained on normal images."""

import importlib

import lazy_loader

_get_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["train"]  # A released name that hexsym.api defines.


def __getattr__(name):
    return importlib.import_module("hexsym.api").train if name == "train" else _get_export(name)
