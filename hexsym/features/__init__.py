"""Feature extraction: extractors, descriptors, dense grids, feature tables and feature maps."""
