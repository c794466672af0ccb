"""Localization: find the indexed source of a crop or edited copy, and its position there."""
