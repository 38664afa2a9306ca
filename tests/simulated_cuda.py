"""Stands in for the CUDA library's launcher: the C++ buffer packs the launch, and ptxsim runs nvcc's PTX."""

import ctypes
import functools
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "csrc" / "cuda" / "accumulate.cu"
LAUNCH_BYTES, THREADS = 16 + 120 * 32, 256  # as in launch.h; ptxsim refuses others
failures = []


@functools.cache
def ptx():
    command = ["nvcc", "-ptx", "-std=c++17", "-arch=sm_80", "-lineinfo", "-o", "/dev/stdout", str(SOURCE)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_int, ctypes.c_size_t)
def _launch(launch, blocks, device, stream):
    import ptxsim

    try:
        ptxsim.launch(ptx(), "accumulate", blocks, THREADS, [ctypes.string_at(launch, LAUNCH_BYTES)])
    except Exception as error:  # ctypes would only print it
        failures.append(ctypes.create_string_buffer(str(error).encode()))
        return ctypes.addressof(failures[-1])
    return None


def launcher(device):
    """Replaces `extension.cuda_launcher`."""
    return ctypes.cast(_launch, ctypes.c_void_p).value, None
