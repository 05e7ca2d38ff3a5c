"""A device that is imitated on the CPU, under the name "meta"."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# These take the host's tensors, as data or as indices.
_CROSSING = (aten.copy_, aten.index, aten.index_put, aten.index_put_)


class OnDevice(torch.Tensor):
    """Numbers that claim to be on another device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    def __new__(cls, x):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device="meta"
        )
        wrapper.numbers = x
        return wrapper

    def tolist(self):
        return self.numbers.tolist()

    def numpy(self, *, force=False):
        assert force, "a device's tensor is no array"
        return self.numbers.numpy(force=True).copy()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


class ImitatedDevice(TorchDispatchMode):
    """Makes "meta" a device that computes, and that refuses the host's tensors."""

    def __init__(self, *, float64=True):
        super().__init__()
        self.float64 = float64

    def wrap(self, x):
        if x.dtype == torch.float64 and not self.float64:
            raise TypeError("this device has no float64")
        return OnDevice(x)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func.namespace == "newton_losses":  # our own operators must cope with the device too
            with self, torch.overrides.enable_reentrant_dispatch(), torch.no_grad():
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = any(isinstance(x, OnDevice) for x in tensors)
        if on_device and func.overloadpacket not in _CROSSING:
            assert all(isinstance(x, OnDevice) or not x.ndim for x in tensors), f"{func} mixes devices"
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = torch.device(kwargs["device"]).type == "meta", "cpu"
        plain_args, plain_kwargs = tree_map_only(OnDevice, lambda x: x.numbers, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, self.wrap, result) if on_device else result
