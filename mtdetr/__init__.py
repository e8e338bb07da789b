"""Object detection from few labels. `__init__.pyi` lists the names; each is imported on first use, as torch is slow."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
