"""Every tensor that the interpreter knows of, named or not."""

import gc
import itertools
import operator
import sys
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from gpumagic.internals import collector, distributed, modules, other_threads, tensors, user_code
from gpumagic.record.census import Link, Storage
from gpumagic.record.report import HOST, Category
from gpumagic.retention import object_layout
from gpumagic.retention.autograd_graphs import walk_graphs
from gpumagic.retention.overlaps import counted_once

_Tensor: Any = torch._C.TensorBase
_Storage: Any = torch.UntypedStorage


def _instances(objects: list[Any], *bases: type) -> Iterator[Any]:
    kinds = list(bases)
    for kind in kinds:  # Looking up ids is several times quicker than `issubclass`, and asks no metaclass.
        kinds += type.__subclasses__(kind)
    return itertools.compress(objects, map(set(map(id, kinds)).__contains__, map(id, map(type, objects))))


def tensors_among(objects: list[Any], *also: type) -> Iterator[Any]:
    """The tensors and storages."""
    return _instances(objects, _Tensor, _Storage, *also)


def _kept_alive(objects: list[Any]) -> Iterator[Any]:
    """The tensors and storages that are in use, without running any Python code between them.

    In PyTorch 2.9, an object that only C++ held does not keep its tensor alive until it is told to. One without any
    user is being freed by another thread, and telling that one would free it twice.
    """
    used_tensors = filter(_Tensor._use_count, _instances(objects, _Tensor))
    addresses = map(operator.attrgetter("_cdata"), _instances(objects, _Storage))
    used_storages = itertools.compress(_instances(objects, _Storage), map(torch._C._storage_Use_Count, addresses))
    return itertools.chain(
        itertools.filterfalse(_Tensor._fix_weakref, used_tensors),  # It returns None, so all of them pass.
        itertools.filterfalse(_Storage._fix_weakref, used_storages),
    )


def all_tensors(*also: type) -> list[Any]:
    """In one call into C, since another thread cannot finish building a tuple while our list refers to it."""
    objects: list[Any] = []
    candidates: list[Any] = []
    found: list[Any] = []
    steps = itertools.chain(
        map(objects.extend, itertools.starmap(gc.get_objects, [()])),
        map(candidates.extend, [tensors_among(objects, *also)]),
        map(found.extend, [_kept_alive(candidates), _instances(candidates, *also)]),
        map(list.clear, [objects, candidates]),
    )
    list(steps)
    return found


def with_gradients(found: list[Any]) -> list[Any]:
    """A gradient has no Python object until someone asks for it."""
    gradients = (tensors.gradient(value) for value in found if tensors.is_tensor(value))
    return found + [gradient for gradient in gradients if gradient is not None]


def storages_of(value: Any, role: Category | None = None) -> list[Storage]:
    return [
        Storage(*place, role, tensors.is_from_allocator(storage))
        for storage in (tensors.storages(value) if tensors.is_tensor(value) else [value])
        if (place := tensors.locate(storage))
    ]


def host_buckets(wrapper: Any) -> list[Storage]:
    """At made-up addresses, since the real ones are hidden. The first buckets are left out: their end goes unseen."""
    device, sizes, is_final = distributed.buckets(wrapper)
    return [
        Storage(device, id(wrapper) + index, size, "gradients")
        for index, size in enumerate(sizes)
        if device == HOST and is_final
    ]


def frozen_among(found: list[Any]) -> set[int]:
    """The ids of the parameters that do not require grad."""
    return {id(weight) for weight in found if type(weight) is torch.nn.Parameter and not tensors.requires_grad(weight)}


def survey(frozen: set[int] | None = None) -> list[Storage]:
    """Each storage that Python can reach, once: those of tensors, of their gradients, and of their graphs.

    The ids of frozen parameters are added to `frozen`.
    """
    with other_threads.held_back(), collector.collector_paused(), tensors.undisturbed():
        found = all_tensors(torch.nn.parallel.DistributedDataParallel)
        if frozen is not None:
            frozen |= frozen_among(found)
        wrappers = list(filter(distributed.is_wrapper, found))
        found = [value for value in found if not modules.is_module(value)]
        held = list(filter(tensors.is_tensor, found))
        attached = list(filter(tensors.has_graph, held))
        storages = [
            Storage(*place) for walked in walk_graphs([attached] if attached else []) for place in walked.places
        ]
        storages += (storage for value in found for storage in storages_of(value))
        storages += (
            storage for tensor in filter(tensors.is_parameter, held) for storage in storages_of(tensor, "parameters")
        )
        storages += (
            storage for gradient in with_gradients(held)[len(held) :] for storage in storages_of(gradient, "gradients")
        )
        storages += (bucket for wrapper in wrappers for bucket in host_buckets(wrapper))
    storages.sort(key=lambda storage: storage.size)  # Two may borrow the same memory: keep the larger.
    return counted_once(list({storage.identity: storage for storage in storages}.values()))


def garbage() -> list[Any]:
    """What the collector would free now. Running it would hide the leak, and run the user's finalisers."""
    candidates = _unmarked()
    candidates.append([])  # Its count is what our own references add up to.
    counts = list(map(sys.getrefcount, candidates))
    inside = Counter(map(id, gc.get_referents(*candidates)))
    suspects = {id(candidate): candidate for candidate in candidates[:-1]}
    alive = [
        suspects.pop(key)
        for key, count in zip(list(suspects), counts, strict=False)
        if count - counts[-1] > inside[key]
    ]
    while alive:
        alive = [suspects.pop(id(held)) for held in gc.get_referents(*alive) if id(held) in suspects]
    return list(suspects.values())


def _unmarked() -> list[Any]:
    """Most of the heap hangs from the imported modules, and ruling that out first is much quicker."""
    unmarked = dict(zip(map(id, objects := gc.get_objects()), objects, strict=True))
    del objects
    level: list[Any] = [sys.modules]
    while level:
        held = filter(gc.is_tracked, gc.get_referents(*level))
        level = [found for found in map(unmarked.pop, map(id, held), itertools.repeat(None)) if found is not None]
    return list(unmarked.values())


def culprit(objects: list[Any]) -> Link | None:
    """The commonest of the user's methods, closures and frames among garbage, or else of their classes."""
    links: Counter[Link] = Counter()
    for value in objects:
        function = value.__func__ if type(value) is types.MethodType else value
        if type(function) is types.FunctionType and user_code.is_user_file(function.__code__.co_filename):
            if function is not value:
                links[Link("method", function.__qualname__)] += 1
            elif value.__qualname__.endswith(f"<locals>.{value.__name__}"):  # Not a method of a redefined class.
                links[Link("lambda" if value.__name__ == "<lambda>" else "closure", value.__name__)] += 1
        elif type(value) is types.FrameType and user_code.is_user_file(value.f_code.co_filename):
            links[Link("frame", value.f_code.co_name)] += 1
        elif object_layout.is_users_class(type(value)):
            links[Link("class", object_layout.name_of(type(value)))] += 1
    return max(links, key=lambda link: (link.form != "class", links[link]), default=None)
