"""Builds the `Step` of protocol.py, for tests that call a back end directly."""

from array import array

from agron_kernels._backends.protocol import FRAME_SETTINGS, GroupSettings, Step

ADAM_SETTINGS = ("lr", "beta1", "beta2", "eps", "weight_decay")


def adamw(lr, beta1, beta2, eps, weight_decay, ema_weight=0.0) -> Step:
    """For up to 1,000 parameters in one group."""
    values = array("d", [0, 0, lr, beta1, beta2, eps, weight_decay, 0, 1]).tobytes()
    names = (*FRAME_SETTINGS, *ADAM_SETTINGS, "amsgrad", "decoupled_weight_decay")
    return Step("adam", GroupSettings(names, values, {}, bytes(8000)), 2, [ema_weight])
