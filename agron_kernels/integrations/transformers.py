"""The fused loss for Transformers' language models, and a Trainer with the fused clip, noise and an EMA."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "this integration needs Transformers: pip install 'agron-kernels[transformers]'", name="transformers"
    )

from .._core.exports import publish
from ._patch_loss import patch_loss
from ._trainer import FusedTrainer

__all__ = ["FusedTrainer", "patch_loss"]

publish(__name__)
