"""A pytest plugin that runs the GPU tests on a pretend `cuda:0`. See README.md.

    pytest -p pretend_cuda -m gpu tests/conformance tests/gpu

Importing it patches torch for the rest of the process. Outside of pytest, also enter `DeviceRules()`.
"""

import devices
import pytest
import torch

from . import factories, kernels, package, runtime, tags, transfers
from .rules import DeviceRules

if torch.cuda.is_available():
    raise pytest.UsageError('pretend_cuda cannot run beside a real GPU; hide it with CUDA_VISIBLE_DEVICES=""')

# This happens on import, so that conftest.py and the test modules already see the device.
for _part in (tags, factories, transfers, runtime, kernels, package):
    _part.install()
devices.HAS_GPU = devices.IS_PRETEND = True
devices.gpu_by_default = factories.gpu_by_default


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with DeviceRules():
        return (yield)
