"""The GPU that the tests run on. The pretend_cuda plugin replaces these before any test module is imported."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
IS_PRETEND = False

# The parameters of tests for the two back ends that run on a GPU.
TRITON = pytest.param("triton", marks=pytest.mark.gpu)
ON_AMD = pytest.mark.deselect_if(HAS_GPU and bool(torch.version.hip), reason="the CUDA kernel is for NVIDIA GPUs")
CUDA_KERNEL = pytest.param("cuda", marks=[pytest.mark.gpu, ON_AMD])


def gpu_by_default():
    """A context in which new tensors are made on the GPU."""
    return torch.device("cuda")
