"""Imports JAX so that it only traces. On a TPU host it would open the chip, which one client holds at a time."""

import os
import warnings

# On a TPU host, importing JAX sets these for its own client. libtpu would read them for ours.
_SET_BY_JAX = ("ENABLE_RUNTIME_UPTIME_TELEMETRY", "LIBTPU_INIT_ARGS", "TPU_ML_PLATFORM", "TPU_ML_PLATFORM_VERSION")
_before = {name: os.environ[name] for name in _SET_BY_JAX if name in os.environ}

try:
    import jax
    from jax._src import xla_bridge
except ImportError as error:
    raise ImportError("Pallas and JAX functions need JAX; run `pip install 'torch-systolic[pallas]'`") from error

__all__ = ["jax"]


def choose_the_cpu() -> None:
    if xla_bridge.backends_are_initialized() and "tpu" in xla_bridge.backends():
        warnings.warn(
            "JAX has already opened the TPU, which only one client can hold, so the tpu device may fail or hang; "
            "set JAX_PLATFORMS=cpu",
            stacklevel=1,
        )
    # The second is what the import fills in on a TPU host.
    elif not os.environ.get("JAX_PLATFORMS") and jax.config.values["jax_platforms"] in (None, "", "tpu,cpu"):
        jax.config.update("jax_platforms", "cpu")


for _name in set(_SET_BY_JAX) - _before.keys():
    os.environ.pop(_name, None)
os.environ.update(_before)
choose_the_cpu()
