"""Anomaly detection, segmentation, texture classification and image retrieval on small machines.

This package exports the function behind each command; its subpackages hold the library.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
