"""Lists the ops of torch that would each be a launch or a copy on a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class DeviceOps(TorchDispatchMode):
    """`names` gains each op that writes to `device`. Views and allocations launch nothing.

    On the meta device, use it with the `bodies_on_meta` fixture.
    """

    def __init__(self, device="meta"):
        super().__init__()
        self.device, self.names = torch.device(device), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        written = any(isinstance(x, torch.Tensor) and x.device == self.device for x in tree_leaves(result))
        if written and not function.is_view and "empty" not in name and name != "_unsafe_view":
            self.names.append(name)
        return result
