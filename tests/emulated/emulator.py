"""A pretend accelerator. Its tensors hold real values on the CPU, and obey the rules of CUDA or of Apple's MPS.

Registering a backend changes PyTorch for the whole process, so the tests that use it run in a process of their own.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


class Backend(backend_registration._DummyBackendModule):
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])


backend_registration._setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)
INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKE_SCALARS = {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", "where", "floor_divide"}
CHECK_BY_ASSERT = {"binary_cross_entropy", "nll_loss_forward", "index", "index_select", "gather", "embedding"}
MULTIPLIED = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "addmm_": (1, 2), "baddbmm": (1, 2)}


class DeviceAssert(BaseException):
    """On CUDA it ends the process, so no `except Exception` may catch it."""


@dataclass(frozen=True)
class Rules:
    float64: bool = True
    tf32: bool = False  # float32 products keep ten bits of each operand


CUDA, TF32, MPS = Rules(), Rules(tf32=True), Rules(float64=False)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        geometry = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **geometry)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Emulator(CUDA).__torch_dispatch__(function, types, args, kwargs)

    def __repr__(self):
        return f"Remote({self.on_host})"

    def __format__(self, spec):
        return repr(self) if self.ndim else format(self.item(), spec)

    def __deepcopy__(self, memo):
        twin = Remote(self.on_host.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        twin = torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin
        return memo.setdefault(id(self), twin)

    def data_ptr(self):
        return self.on_host.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on an accelerator cannot become an array. Move it to the CPU first.")
        return self.detach().cpu().numpy()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.on_host = other.on_host


class Emulator(TorchDispatchMode):
    def __init__(self, rules):
        super().__init__()
        self.rules, self.generators = rules, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.overloadpacket.__name__
        remote = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Remote)]
        stays = torch.device(kwargs["device"]).type == DEVICE.type if kwargs.get("device") else bool(remote)
        if not remote and not stays:
            return function(*args, **kwargs)
        self._check(function, name, args, kwargs, bool(remote))
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        values, options = tree_map_only(Remote, lambda tensor: tensor.on_host, (list(args), kwargs))
        for place in MULTIPLIED.get(name, ()) if self.rules.tf32 else ():
            values[place] = _ten_bits(values[place])
        try:
            result = function(*values, **options)
        except (RuntimeError, IndexError) as error:
            if name in CHECK_BY_ASSERT and ("out of" in str(error) or "between 0 and 1" in str(error)):
                raise DeviceAssert(f"{function}: {error}") from error
            raise
        if torch.Tag.inplace_view in function.tags:
            with torch.utils._mode_utils.no_dispatch():
                torch.ops.aten.as_strided_(args[0], values[0].shape, values[0].stride(), values[0].storage_offset())
        if function._schema.is_mutable and function._schema.returns:
            return kwargs.get("out", args[0])
        is_plain_view = function.is_view and not remote[0].is_inference()
        with torch.inference_mode(torch.is_inference_mode_enabled() and not is_plain_view):
            return tree_map(self._placed, result) if stays else result

    def _placed(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.float64 and not self.rules.float64:
            raise TypeError("This device has no float64.")
        return Remote(value)

    def _check(self, function, name, args, kwargs, has_remote):
        assert "mkldnn" not in str(function), f"{function} runs only on the CPU"
        assert str(function) != "aten.median.dim", "deterministic mode forbids median(dim) on CUDA"
        generator = kwargs.get("generator")
        assert generator is None or any(generator._cdata == own._cdata for own in self.generators), "a CPU generator"
        operands = (args[0], args[2:]) if name in INDEXED else (args, kwargs)  # indices may lie on the CPU
        strays = [leaf for leaf in tree_leaves(operands) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
        if name in INDEXED | TAKE_SCALARS or torch.Tag.pointwise in function.tags:
            written = args[0] if function._schema.is_mutable or name in INDEXED else None
            strays = [tensor for tensor in strays if tensor.ndim or tensor is written]
        if has_remote and strays and name not in ("copy_", "_to_copy"):
            raise RuntimeError(f"{function} found tensors on two devices")


def _ten_bits(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    mantissa, exponent = torch.frexp(tensor)
    return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


@contextmanager
def emulated(rules):
    emulator, real = Emulator(rules), torch.Generator

    class Factory(type):
        def __instancecheck__(cls, value):
            return isinstance(value, real)

        def __call__(cls, device="cpu"):
            generator = real()
            emulator.generators += [generator] * (torch.device(device).type == DEVICE.type)
            return generator

    lifts = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device=) would bypass the emulator
    try:
        generators = mock.patch.object(torch, "Generator", Factory("Generator", (), {}))
        with generators, torch.autograd.set_multithreading_enabled(False), emulator:
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifts)
