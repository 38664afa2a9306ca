"""Builds the `Step` of protocol.py, for tests that call a back end directly."""

from array import array

from agron_kernels._backends.protocol import GroupSettings, Step


def adamw(lr, beta1, beta2, eps, weight_decay, ema_weight=0.0) -> Step:
    """For up to 1,000 parameters in one group."""
    values = array("d", [lr, beta1, beta2, eps, weight_decay]).tobytes()
    settings = GroupSettings(("lr", "beta1", "beta2", "eps", "weight_decay"), values, {}, bytes(8000))
    return Step("adamw", settings, ema_weight)
