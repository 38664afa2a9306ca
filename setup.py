"""Builds the extension with CMake and ninja. pyproject.toml has everything else.

AGRON_BUILD_NATIVE=0 leaves the extension out, AGRON_BUILD_CUDA=0 only its CUDA kernel, and AGRON_SANITIZE=1
builds it with AddressSanitizer and UBSan.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NOTES, CUDA_LIBRARY = "_build_notes.json", "libagron_cuda.so"


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return os.environ.get("CUDACXX") or (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc")


def why_no_extension() -> str | None:
    if os.environ.get("AGRON_BUILD_NATIVE") == "0":
        return "it was installed with AGRON_BUILD_NATIVE=0"
    if not os.environ.get("CXX") and not any(map(shutil.which, ("c++", "g++", "clang++", "cl"))):
        return "no C++ compiler was found when it was installed"
    return None


def why_no_cuda() -> str | None:
    if os.environ.get("AGRON_BUILD_CUDA") == "0":
        return "it was installed with AGRON_BUILD_CUDA=0"
    return None if find_nvcc() and sys.platform == "linux" else "nvcc was not found when it was installed"


class CMakeBuild(build_ext):
    def run(self) -> None:
        module = Path(self.get_ext_fullpath("agron_kernels._C")).resolve()
        package = module.parent
        package.mkdir(parents=True, exist_ok=True)
        for stale in (module, package / CUDA_LIBRARY):  # of an earlier build with other settings
            stale.unlink(missing_ok=True)
        notes = {"native": why_no_extension(), "cuda": why_no_cuda()}
        (package / NOTES).write_text(json.dumps(notes))
        if notes["native"]:
            print(f"agron_kernels: leaving out the C++ extension: {notes['native']}", file=sys.stderr)
            return
        try:
            self.run_cmake(package, cuda=not notes["cuda"])
        except (ImportError, OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(
                f"agron_kernels: the C++ extension failed to build ({error}); the cause is above.\n"
                "Set AGRON_BUILD_NATIVE=0 to install without it: CPU tensors then use plain PyTorch, which is slower.\n"
                "If only nvcc fails, AGRON_BUILD_CUDA=0 is enough: GPU tensors then accumulate with Triton."
            ) from error

    def run_cmake(self, package: Path, cuda: bool) -> None:
        import pybind11

        folder = str(Path(self.build_temp).resolve())
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "AGRON_CUDA": cuda,
            "AGRON_SANITIZE": os.environ.get("AGRON_SANITIZE") == "1",
        } | ({"CMAKE_CUDA_COMPILER": find_nvcc()} if cuda else {})
        options = [f"-D{name}={value}" for name, value in settings.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # The tools may lie beside an interpreter whose environment was never activated.
        env = os.environ | {"PATH": os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])}
        for arguments in (
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", folder, *options],  # pip's last environment is gone
            ["--build", folder],
            ["--install", folder, "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=env)


setup(ext_modules=[Extension("agron_kernels._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
