"""Semantic segmentation: annotations, the pixel classifier, regularisation and map writing."""
