"""Visualisation: plots, contact sheets, overlays, HTML reports and the search page's server."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
