"""The ways to install, outside the checkout. The slow ones each make a clean environment, and need a package index."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("AGRON_", "PYTHONPATH", "CXX"))}


def run(*command, cwd=None, check=True, **env):
    done = subprocess.run(
        command, cwd=cwd, env=CLEAN | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert (done.returncode == 0) == check, done.stdout
    return " ".join(done.stdout.split())


def copy_sources(to):
    to.mkdir()
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, to)
    for name in ("agron_kernels", "csrc"):
        shutil.copytree(ROOT / name, to / name, ignore=shutil.ignore_patterns("*.so", "*.json", "__pycache__"))
    return to


@pytest.fixture
def sources(tmp_path):
    return copy_sources(tmp_path / "sources")


@pytest.mark.parametrize(
    ("env", "reason"), [({"AGRON_BUILD_NATIVE": "0"}, "AGRON_BUILD_NATIVE=0"), ({"PATH": "/none"}, "no C++ compiler")]
)
def test_without_the_extension(sources, env, reason):
    run(sys.executable, "setup.py", "build", "--build-lib", "lib", cwd=sources, **env)
    assert (sources / "lib" / "agron_kernels" / "py.typed").exists() and not list(sources.rglob("*.so"))
    # The finder of an editable install would supply the checkout's extension.
    code = "import sys; sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
    code += "import torch, agron_kernels as ak; print(ak.backend_for(torch.ones(1)), ak.logsumexp(torch.ones(1)))"
    output = run(sys.executable, "-c", code, cwd=sources / "lib")
    assert output.count(reason) == 1 and output.endswith("reference tensor(1.)")


def test_a_broken_compiler_fails_loudly(sources):
    assert "AGRON_BUILD_NATIVE=0" in run(sys.executable, "setup.py", "build_ext", cwd=sources, check=False, CXX="false")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist, and the wheel that is built from it under isolation."""
    folder = copy_sources(tmp_path_factory.mktemp("dist") / "sources")
    run(sys.executable, "-m", "build", cwd=folder)
    return {"sdist": next(folder.glob("dist/*.tar.gz")), "wheel": next(folder.glob("dist/*.whl"))}


def environment(folder, *requirements, **env):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", "--no-compile", *requirements, **env)
    return folder / "bin"


@pytest.mark.slow
def test_what_is_shipped(dist):
    with tarfile.open(dist["sdist"]) as sdist:
        assert any(name.endswith("accumulate.cu") for name in sdist.getnames())
    assert "agron_kernels/py.typed" in zipfile.ZipFile(dist["wheel"]).namelist()


@pytest.mark.slow
@pytest.mark.parametrize("torch", ["2.11.0", "2.13.0", "2.14.1"])
def test_one_wheel_serves_each_torch(dist, torch, tmp_path):
    tools = environment(tmp_path / "env", f"torch=={torch}", dist["wheel"])
    assert "native" in run(tools / "agron-kernels", "verify", cwd=tmp_path)


@pytest.mark.slow
def test_the_sdist_without_nvcc_and_triton(dist, tmp_path):
    path = os.pathsep.join(p for p in os.environ["PATH"].split(os.pathsep) if not shutil.which("nvcc", path=p))
    tools = environment(tmp_path / "env", "--no-cache-dir", "torch==2.13.0", dist["sdist"], PATH=path, CUDA_HOME="")
    run(tools / "pip", "uninstall", "--yes", "triton")
    info = run(tools / "agron-kernels", "info", cwd=tmp_path, COLUMNS="300")
    assert "nvcc was not found" in info and "No module named 'triton'" in info
    assert "native" in run(tools / "agron-kernels", "verify", cwd=tmp_path)


@pytest.mark.slow
def test_a_git_url(tmp_path):
    tools = environment(tmp_path / "env", "torch==2.13.0", f"git+{ROOT.as_uri()}")
    assert "native" in run(tools / "python", "-m", "agron_kernels", "verify", cwd=tmp_path)


@pytest.mark.parametrize(
    ("cards", "known", "expected"),
    [
        (None, (75, 80, 86, 89, 90, 100, 120), (75, 80, 86, 89, 90, 100, 120)),
        ("8.7 8.7 9.0", (70, 75, 80, 86, 87, 89, 90), (75, 80, 86, 89, 90, 87)),
        ("12.1", (75, 80, 86), (75, 80, 86)),  # a card that is newer than nvcc gets the PTX
    ],
)
def test_the_cuda_kernel_is_built_for_common_cards_and_the_one_at_hand(tmp_path, cards, known, expected):
    tools = {"nvcc": "echo " + " ".join(f"sm_{n}" for n in known), "nvidia-smi": f"echo {cards}" if cards else "exit 9"}
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "ask.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/csrc/cuda/architectures.cmake")\n'
        'agron_cuda_architectures(nvcc chosen)\nmessage("${chosen}")\n'
    )
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    chosen = run("cmake", "-P", "ask.cmake", cwd=tmp_path, PATH=path)
    assert chosen.split(";") == [*(f"{n}-real" for n in expected), "80-virtual"]
