"""The names under which released pickles know the loss."""

from ._forward import keep_patched as _warn_if_bypassed
from ._model_loss import ModelLoss as CausalLoss
from ._patch_loss import patch_loss

__all__ = ["CausalLoss", "_warn_if_bypassed", "patch_loss"]
