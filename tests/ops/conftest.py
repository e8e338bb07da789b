import shutil
from functools import cache

import pytest

from mtdetr.ops import cuda_kernels

from .host import HostModule


@pytest.fixture(scope="session")
def host_module(tmp_path_factory):
    """A function from a variant to its CUDA source, built for the host."""
    if shutil.which("g++") is None:
        pytest.skip("running CUDA source on the host needs g++")
    return cache(lambda variant: HostModule(cuda_kernels.source(variant), tmp_path_factory.mktemp("host")))
