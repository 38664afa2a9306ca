"""Which tensors are on the pretend device. Their memory is the CPU's, and their storage carries a tag."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

CUDA = torch.device("cuda", 0)
Base = torch._C.TensorBase  # its methods are the unpatched ones

_ON_GPU, _UNPLACED = "_pretend_on_gpu", "_pretend_unplaced"


@dataclass
class State:
    suspended: bool = False  # torch's own code is running, and must see plain CPU tensors
    to_gpu: bool | None = None  # where the running factory or copy puts its result; None outside of those
    gpu_by_default: bool = False
    syncs_raise: bool = False


state = State()


@contextlib.contextmanager
def changed(**values: bool | None) -> Iterator[None]:
    """Set fields of `state` for the length of a block."""
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Inside, every tensor is a CPU tensor and no device rule applies."""
    with changed(suspended=True), _disable_current_modes():
        yield


def host_sync(cause: str) -> None:
    """Note that a real GPU would make the host wait here."""
    if state.syncs_raise:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause} (pretend_cuda)")


def names_gpu(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def marks(tensor: Tensor) -> dict[str, bool]:
    """Where a tensor's tags are kept: on its storage, so that all views share them, or else on the tensor."""
    with torch._C.DisableTorchFunction():
        if Base.layout.__get__(tensor) is torch.strided:
            with contextlib.suppress(RuntimeError):  # the wrappers of torch.func have no storage
                return vars(Base.untyped_storage(tensor))
    return vars(tensor)


def on_gpu(tensor: Tensor) -> bool:
    return marks(tensor).get(_ON_GPU, False)


def put_on_gpu(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        if not Base.is_meta.__get__(tensor):
            marks(tensor)[_ON_GPU] = True
    return tensor


def is_unplaced(tensor: Tensor) -> bool:
    """Whether autograd's C++ made this tensor from nothing. It asks for the CPU there, so either device may use it."""
    return marks(tensor).get(_UNPLACED, False)


def mark_unplaced(tensor: Tensor) -> None:
    marks(tensor)[_UNPLACED] = True


def _appears_on_gpu(tensor: Tensor) -> bool:
    return not state.suspended and on_gpu(tensor)


def _saved_location(storage: torch.UntypedStorage) -> str | None:
    return str(CUDA) if vars(getattr(storage, "_untyped_storage", storage)).get(_ON_GPU) else None


def _restored(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    if not names_gpu(location):
        return None
    vars(storage)[_ON_GPU] = True
    return storage


def install() -> None:
    Tensor.device = property(lambda t: CUDA if _appears_on_gpu(t) else Base.device.__get__(t))
    Tensor.is_cuda = property(_appears_on_gpu)
    Tensor.is_cpu = property(lambda t: Base.is_cpu.__get__(t) and not _appears_on_gpu(t))
    torch.serialization.register_package(1, _saved_location, _restored)  # priority 1 comes before torch's own
