"""Object detection from few labels. `__init__.pyi` lists the names; each is imported on first use, as torch is slow."""

import lazy_loader

from mtdetr.startup import starting_up

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = starting_up()(_import_name)
