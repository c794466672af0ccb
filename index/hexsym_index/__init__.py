"""Records and 64-bit binary codes in LMDB, searched by multi-index hashing."""

import lazy_loader

# Importing is lazy, so that a program that only reads records does not load NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
