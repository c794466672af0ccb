"""Georeferencing: GeoTIFF tags, world files, ground areas, and access to GDAL."""
