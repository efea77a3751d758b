"""Tensors that have shapes but no memory, on which a whole training step can run.

torch's `FakeTensor` is a subclass without any values. DDP's reducer cannot take it, transformers and Paceline choose
other paths when they see it, and routing tokens to experts needs values. So these are plain CPU tensors on address
space that is never written, and only the small tensors that follow from the batch, such as positions, are real.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.fake_group import Traffic, finished, is_collective, traffic_of

_aten = torch.ops.aten
_META, _CPU = torch.device("meta"), torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE_SIZE = "_paceline_fake_size"  # On a fake storage: the bytes that it stands for now.
_READ_NOTHING = {"_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd", "aten::_unsafe_view"}
# For each operator that picks experts, the place of the indices among its results.
_CHOICES = {_aten.topk.default: 1, _aten.max.dim: 1}


class Observer(Protocol):
    def note_operator(self, name: str, inputs: list[Tensor], made: list[Tensor], flops: int) -> None:
        """`made` has the results that are on new storages."""

    def note_traffic(self, traffic: Traffic) -> None: ...

    def note_resize(self, storage: UntypedStorage, size: int) -> None: ...


class _Shape(NamedTuple):
    """A result. With a `viewed`, it lies on the storage of the input at that place."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    viewed: int | None


def fake_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous fake tensor of that shape. Only an operator under `faking` may write to it."""
    meta = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=_META)
    with torch._C._DisableTorchDispatch():
        return _fake(_shape_of(meta, []), [])


def is_fake(tensor: Tensor) -> bool:
    return _FAKE_SIZE in vars(tensor.untyped_storage())


@contextlib.contextmanager
def faking(observer: Observer) -> Iterator[None]:
    """Operators in this block compute nothing if an input is fake or the result is large. Fake values read as 0."""
    resize, size = UntypedStorage.resize_, UntypedStorage.size

    def resize_(storage: UntypedStorage, nbytes: int) -> Any:
        """FSDP frees and refills its gathered weights this way, and no operator shows it."""
        observer.note_resize(storage, nbytes)
        if _FAKE_SIZE not in vars(storage):
            return resize(storage, nbytes)
        vars(storage)[_FAKE_SIZE] = nbytes
        return storage

    sizes = {"resize_": resize_, "size": lambda storage: vars(storage).get(_FAKE_SIZE, size(storage))}
    with mock.patch.multiple(UntypedStorage, **sizes), _Faking(observer):  # type: ignore[call-overload]
        yield


class _Faking(TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch's guard against that would take longer than most operators do."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs)  # DTensor is working out a shape.
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # The subclass turns it into operators on plain tensors, which come back here.
        operator = _operator(func)
        if operator.is_composite:  # Autograd usually takes these apart, but not inside a subclass's own operator.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.reads_nothing:
            return func(*args, **kwargs)
        inputs: list[Tensor] = []
        key = (func, _outline(args, inputs), _outline(kwargs.values(), inputs), *kwargs)
        if kwargs.get("device") == _META or any(each.is_meta for each in inputs):
            return func(*args, **kwargs)
        has_values, flops = not any(map(is_fake, inputs)), 0
        if operator.writes:
            result = func(*args, **kwargs) if has_values else operator.written(args, kwargs)
            if has_values and operator.name == "c10d::alltoall_base_" and args[0].shape == args[1].shape:
                args[0].copy_(args[1])  # As many tokens arrive as leave. torch 2.9's fake group writes nothing.
        elif func is _aten._local_scalar_dense.default:
            return func(*args)
        elif func is _aten.index.Tensor and any(map(_is_known_mask, args[1])):
            indices = [part for each in args[1] for part in (each.nonzero().T if _is_known_mask(each) else [each])]
            return self.__torch_dispatch__(func, types, (args[0], indices))
        else:
            result, flops = _compute(func, args, kwargs, key, inputs, has_values)
        outputs: list[Tensor] = []
        _outline([] if operator.writes else [result], outputs)
        if operator.communicates:
            self._observer.note_traffic(traffic_of(func, args, result))
        seen = [each.untyped_storage() for each in inputs] if outputs else []
        made = [each for each in outputs if each.untyped_storage() not in seen]
        self._observer.note_operator(operator.name, inputs, made, flops)
        return result


class _Operator(NamedTuple):
    name: str
    is_composite: bool
    reads_nothing: bool
    communicates: bool
    writes: bool
    written: Callable[[Any, Any], Any]


@functools.cache
def _operator(func: Any) -> _Operator:
    schema, is_c10d = func._schema, func.namespace == "c10d"
    sets = [each.alias_info and each.alias_info.before_set for each in schema.arguments]
    aliases = [each.alias_info for each in schema.returns if each.alias_info and each.alias_info.is_write]
    places = [sets.index(each.before_set) for each in aliases]

    def written(args: Any, kwargs: Any) -> Any:
        results = tuple(args[at] if at < len(args) else kwargs[schema.arguments[at].name] for at in places)
        return results[0] if len(results) == 1 else results or None

    changes_shape = torch.Tag.inplace_view in func.tags
    reads_nothing = func.is_view or changes_shape or schema.name in _READ_NOTHING or func.namespace == "profiler"
    writes = is_c10d or (schema.is_mutable and len(places) == len(schema.returns))
    result = functools.partial(finished, func) if is_c10d else written
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_composite = func.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU")
    return _Operator(schema.name, is_composite, reads_nothing, is_collective(func), writes, result)


def _outline(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that the shapes of an operator's results depend on. The tensors among the values are added to the list."""
    outline: list[Any] = []
    for each in values:
        if isinstance(each, Tensor):
            tensors.append(each)
            outline.append((each.shape, each.stride(), each.dtype))
        elif isinstance(each, (list, tuple)):
            outline.append(_outline(each, tensors))
        else:
            outline.append((type(each), each))
    return tuple(outline)


_results: dict[Any, tuple[Any, int]] = {}


def _compute(func: Any, args: Any, kwargs: Any, key: Any, inputs: list[Tensor], has_values: bool) -> tuple[Any, int]:
    if key not in _results:
        try:
            _results[key] = _on_meta(func, args, kwargs)
        except RuntimeError as error:
            if has_values:
                return func(*args, **kwargs), 0
            if isinstance(error, NotImplementedError) or torch.Tag.dynamic_output_shape in func.tags:
                raise UnsupportedError(f"the result of {func} has a shape that only real values can tell") from None
            raise
    shapes, flops = _results[key]
    listed = shapes if type(shapes) in (list, tuple) else [shapes]
    if has_values and all(_is_small(each, bool(inputs)) for each in listed if isinstance(each, _Shape)):
        return func(*args, **kwargs), flops
    results = [_fake(each, inputs) if isinstance(each, _Shape) else each for each in listed]
    if func in _CHOICES and inputs[0].numel():
        indices = results[_CHOICES[func]]
        choices = inputs[0].numel() // indices.numel() * (args[1] if func is _aten.topk.default else 1)
        # In turn, so that every expert gets as many tokens as any other.
        results[_CHOICES[func]] = (torch.arange(indices.numel()) % choices).view(indices.shape).clone()
    return (type(shapes)(results) if listed is shapes else results[0]), flops


def _on_meta(func: Any, args: Any, kwargs: Any) -> tuple[Any, int]:
    metas: list[Tensor] = []

    def to_meta(tensor: Tensor) -> Tensor:
        metas.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))
        return metas[-1]

    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = _META
    if func is _aten._grouped_mm.default:
        result, flops = _grouped_product(*args, **kwargs)
    else:
        result, formula = func(*args, **kwargs), flop_registry.get(func.overloadpacket)
        flops = formula(*args, **kwargs, out_val=result) if formula else 0
    return tree_map_only(Tensor, lambda each: _shape_of(each, metas), result), flops


def _grouped_product(left: Tensor, right: Tensor, offs: Any = None, *others: Any, **named: Any) -> tuple[Tensor, int]:
    """torch's rule for the shape takes only bf16, although its kernels take more."""
    groups = (len(offs),) if left.ndim == right.ndim == 2 else left.shape[:1] if left.ndim == right.ndim else ()
    result = left.new_empty((*groups, left.shape[-2], right.shape[-1]))
    return result, 2 * left.shape[-1] * (left.shape[-2] * right.shape[-1] if left.ndim == 2 else result.numel())


def _shape_of(meta: Tensor, inputs: Sequence[Tensor]) -> _Shape:
    storage = meta.untyped_storage()
    viewed = next((at for at, each in enumerate(inputs) if each.untyped_storage() is storage), None)
    return _Shape(tuple(meta.shape), meta.stride(), meta.dtype, storage.nbytes(), viewed)


def _fake(shape: _Shape, inputs: Sequence[Tensor]) -> Tensor:
    if shape.viewed is not None:
        return inputs[shape.viewed].as_strided(shape.size, shape.stride)
    # The system sets no memory aside for a private mapping that cannot be written.
    space = mmap.mmap(-1, shape.nbytes or 1, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    storage = torch.frombuffer(space, dtype=torch.uint8).untyped_storage()
    vars(storage)[_FAKE_SIZE] = shape.nbytes
    return torch.empty(0, dtype=shape.dtype, device=_CPU).set_(storage, 0, shape.size, shape.stride)


def _is_small(shape: _Shape, has_inputs: bool) -> bool:
    """Indices and masks may steer the model's code. A new floating-point tensor may become a buffer for weights."""
    if shape.dtype.is_floating_point:
        return shape.nbytes <= (2**22 if has_inputs else 32)
    return shape.nbytes <= (2**22 if shape.dtype.itemsize == 1 else 2**28)


def _is_known_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool and not is_fake(index)
