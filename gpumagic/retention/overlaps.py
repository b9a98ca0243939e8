"""Storages that share memory, as the weights from a mapped checkpoint do with the mapping of the whole file."""

from collections import defaultdict
from collections.abc import Sequence

from gpumagic.record.census import Storage
from gpumagic.record.report import HOST


def counted_once(storages: Sequence[Storage]) -> list[Storage]:
    """In the same order. Bytes that one storage borrows from another count for the borrower alone."""
    found = list(storages)
    if all(storage.tracked for storage in found):
        return found
    lent: defaultdict[int, list[Storage]] = defaultdict(list)
    outer, outer_end, lent_until = 0, 0, 0
    # Gradient buckets have made-up addresses.
    real = (number for number, storage in enumerate(found) if storage.device == HOST and storage.role != "gradients")
    for number in sorted(real, key=lambda number: found[number].address):
        storage = found[number]
        end = storage.address + storage.size
        if storage.tracked or storage.address >= outer_end:
            outer, outer_end, lent_until = number, end, 0
        elif end > outer_end:  # Windows that slide over an array.
            found[number] = storage._replace(size=end - outer_end)
            outer, outer_end, lent_until = number, end, outer_end
        else:
            own, lent_until = max(0, end - max(storage.address, lent_until)), max(end, lent_until)
            found[number] = storage._replace(size=own, tracked=found[outer].tracked)
            lent[outer].append(found[number])
    for number, parts in lent.items():
        found[number] = _without(found[number], parts)
    return found


def _without(lender: Storage, parts: list[Storage]) -> Storage:
    """A mapping that the cell made is a single block to the allocator, so it needs the role of what it holds."""
    is_weights = 2 * sum(part.size for part in parts if part.role == "parameters") > lender.size
    return lender._replace(
        size=lender.size - sum(part.size for part in parts),
        role="parameters" if is_weights else lender.role,
        lent=tuple((part.address, part.size) for part in parts),
    )
