"""The accumulation buffer's CUDA kernel: it is verified, and it never falls back silently."""

import json
import warnings

import pytest
import torch
from devices import HAS_GPU

import agron_kernels as ak
from agron_kernels._backends import extension
from agron_kernels._cli import machine, main

CAUSE = "the CUDA kernel does not run on cuda:0: no kernel image is available for execution on the device"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.deselect_if(not HAS_GPU or bool(torch.version.hip), reason="needs an NVIDIA GPU or the pretend device"),
]


@pytest.fixture
def failing(monkeypatch):
    """Call it to make the kernel unable to run, either although it was built or because it was not."""

    def fail(built):
        monkeypatch.setattr(extension, "cuda_launcher", lambda device: (0, CAUSE))
        monkeypatch.setattr(extension, "expects_cuda_kernel", lambda device: built and device.type == "cuda")

    return fail


@pytest.fixture
def verify(monkeypatch, tmp_path):
    """Runs `verify` on the native back end, and returns the exit code and the saved result."""
    monkeypatch.setattr(machine, "gpu", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(machine, "device_name", str)

    def run():
        ops = ["--op", "accumulate", "--op", "ema"]
        code = main(["verify", "--backend", "native", *ops, "--json", str(tmp_path / "verify.json")])
        return code, json.loads((tmp_path / "verify.json").read_text())

    return run


@pytest.mark.parametrize("built", [True, False])
def test_triton_takes_over_with_one_warning_if_the_kernel_was_built(failing, built):
    failing(built)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            p = torch.nn.Parameter(torch.zeros(5, device="cuda"))
            window = ak.GradAccumulator([p], 2)
            for factor in (1.0, 3.0):
                window.backward((factor * p).sum())
            window.flush()
            assert p.grad.tolist() == [2.0] * 5
    messages = [str(warning.message) for warning in caught if "agron_kernels" in str(warning.message)]
    assert messages == [f"agron_kernels accumulates with backend 'triton', which is slower: {CAUSE}"] * built


def test_verify_checks_the_kernel_on_accumulation_only(verify):
    if problem := extension.cuda_launcher(torch.device("cuda", 0))[1]:
        pytest.skip(problem)
    code, saved = verify()
    assert code == 0 and not saved["notes"]
    assert [result["op"] for result in saved["results"] if "native on cuda" in result["ours"]] == ["accumulate"] * 3


def test_a_built_kernel_that_cannot_run_fails_verify(failing, verify):
    failing(built=True)
    code, saved = verify()
    assert code == 1 and not saved["passed"]
    assert CAUSE in saved["results"][-1]["ours"]["native on cuda"]["failure"]


def test_verify_says_that_a_kernel_which_was_not_built_is_not_checked(failing, verify):
    failing(built=False)
    assert verify()[1]["notes"] == [f"native on cuda is not checked: {CAUSE}"]
