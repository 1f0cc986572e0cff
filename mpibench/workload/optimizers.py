"""What each optimizer brings to a recipe that was written for another."""

from typing import Any

LAYERWISE = ("lars", "lamb")  # they scale each layer's update to the norm of its weights
LARS_TRUST = 0.05
LAMB_EPSILON = 1e-6
LAMB_STEPS = 256  # the length of a run at its default learning rate. A longer run gets a lower one
WARMUP_SHARE = 0.2  # of the run, if the recipe gives no length

_LARGE_BATCH = {
    "base_batch_size": 1024,
    "lr_scaling": "sqrt",
    "lr_warmup_epochs": None,
    "lr_schedule": "linear",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 0.01},
    "adam": {"lr": 0.001, "lr_scaling": "sqrt"},
    "lars": _LARGE_BATCH | {"lr": 0.6, "momentum": 0.8, "weight_decay": 0.0005},
    "lamb": _LARGE_BATCH | {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01},
}


def defaults_after_switch(old: str, new: str) -> dict[str, Any]:
    """SGD's learning rate would wreck Adam, and Adam's would stall SGD."""
    old, new = (name.replace("adamw", "adam") for name in (old, new))
    return {} if old == new else _DEFAULTS[new]
