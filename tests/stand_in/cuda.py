"""An H100."""

import torch

from stand_in import device_module, operators, shim

H100 = {"name": "Stand-in H100", "major": 9, "minor": 0, "multi_processor_count": 132}


def install():
    operators.install("CUDA")
    device_module.fill(torch.cuda, "cuda", H100)
    torch.version.cuda = "13.0"
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_get_sync_debug_mode = lambda: shim.state.sync_debug_mode
    torch._C._cuda_set_sync_debug_mode = lambda mode: setattr(shim.state, "sync_debug_mode", mode)
    _allocate_storages()


def _allocate_storages():
    """`deepcopy` and `torch.load` make storages, which a CPU build refuses to do for CUDA."""

    def new(cls, *args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
        kwargs |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = new
