"""Has `flex_attention` take the device, which is not on its list."""

from types import ModuleType

from torch import Tensor


def apply(flex: ModuleType) -> None:
    validate = flex._validate_device

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "tpu":
            validate(query, key, value)

    flex._validate_device = validate_device  # type: ignore[attr-defined]
