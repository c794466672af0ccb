"""Pretrained neural networks that run in NumPy as feature extractors."""
