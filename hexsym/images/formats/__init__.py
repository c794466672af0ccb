"""Streaming decoders, which yield the stored samples of each file format in strips.

The decoders parse containers. zlib, Pillow and imagecodecs do the decompression.
"""
