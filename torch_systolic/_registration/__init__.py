"""Makes the device known to PyTorch, or keeps the reason why not for when it is asked for."""

import torch
from torch.utils.backend_registration import generate_methods_for_privateuse1_backend, rename_privateuse1_backend

from torch_systolic._registration import native
from torch_systolic._registration.unusable import Unusable

DEVICE = "tpu"
SLOT_REMEDY = "Uninstall that one, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and `import torch_systolic` first"
_UNCLAIMED = "privateuseone"

# Why the device is not registered, for `systolic info`.
refusal: str | None = None


def register() -> None:
    global refusal
    holder = torch._C._get_privateuse1_backend_name()
    if holder != _UNCLAIMED:
        _stand_aside(f"the backend {holder!r} holds PyTorch's one slot for outside devices")
        return
    if hasattr(torch, DEVICE):
        _stand_aside("another package has set torch.tpu")
        return
    try:
        glue = native.load()
    except ImportError as error:
        refusal = f"the tpu device cannot be used: {error}"
        rename_privateuse1_backend(DEVICE)
        torch._register_device_module(DEVICE, Unusable(refusal))
        return
    if glue.is_backend_slot_taken():
        _stand_aside("another backend holds PyTorch's one slot for outside devices")
        return

    # These import the glue.
    from torch_systolic import _kernels, _patches, tpu
    from torch_systolic._compile import routing
    from torch_systolic._registration import process_group, serialization
    from torch_systolic._runtime import events, startup
    from torch_systolic._runtime.explain import history

    rename_privateuse1_backend(DEVICE)
    glue.register_backend(startup.start)
    torch._register_device_module(DEVICE, tpu)
    generate_methods_for_privateuse1_backend(for_storage=True)
    events.install(history.note)
    serialization.install()
    routing.install()
    _kernels.install()
    process_group.install()
    _patches.install()


def _stand_aside(cause: str) -> None:
    global refusal
    refusal = f"the tpu device cannot be used: {cause}. {SLOT_REMEDY}"
    # A backend that is named "tpu", or has no name yet, may still register its module, and PyTorch refuses a second.
    if not hasattr(torch, DEVICE) and torch._C._get_privateuse1_backend_name() not in (DEVICE, _UNCLAIMED):
        setattr(torch, DEVICE, Unusable(refusal))
