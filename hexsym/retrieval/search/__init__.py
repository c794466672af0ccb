"""Similarity search in an index, and its evaluation."""
