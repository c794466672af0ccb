"""Detection of duplicate and near-duplicate images in an index."""
