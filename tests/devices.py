"""The GPU that the tests run on. The pretend_cuda plugin replaces these before any test module is imported."""

import torch

HAS_GPU = torch.cuda.is_available()
IS_PRETEND = False


def gpu_by_default():
    """A context in which new tensors are made on the GPU."""
    return torch.device("cuda")
