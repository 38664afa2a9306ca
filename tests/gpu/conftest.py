import importlib.util

import pytest
from devices import HAS_GPU
from gpu_support import Card, Rehearsal


@pytest.fixture(
    params=[
        pytest.param(Card(), id="card", marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]),
        pytest.param(Rehearsal(), id="rehearsal", marks=pytest.mark.skipif(HAS_GPU, reason="there is a GPU")),
    ]
)
def rig(request):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    return request.param
