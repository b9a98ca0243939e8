"""What a trial tells the user: what it skipped, held back and guessed, and why it stopped."""

from gpumagic.dryrun.world import OutOfTime, world
from gpumagic.internals import call_stack, user_code
from gpumagic.record.gaps import describe
from gpumagic.record.units import listing

_MOST_NOTES = 30


def collected() -> tuple[str, ...]:
    skipped = [
        f"{rounds:,} {what} at {place}" if place else f"{rounds:,} {what}"
        for (what, place), rounds in world.skipped.items()
    ]
    notes = [f"Skipped {listing(skipped, 6)}, which looked like those that were simulated."] if skipped else []
    if writes := [_first_of(list(written), place) for place, written in world.skipped_writes.items()]:
        notes.append(f"Skipped {listing(writes, 12)}.")
    if world.held_back:
        notes.append(f"Held back, although the cell saw them succeed: {listing(list(world.held_back), 8)}.")
    for what, places in world.notes.items():
        where = [f"{place} ({times:,} times)" if times > 1 else place for place, times in places.items() if place]
        notes.append(f"{what}: {listing(where, 12)}." if where else f"{what}.")
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"And {len(notes) - _MOST_NOTES:,} more of these."]
    return tuple(notes)


def _first_of(writes: list[str], place: str) -> str:
    first, *others = writes
    return f"{first} and {len(others):,} more ({place})" if others else f"{first} ({place})"


def why_it_stopped(error: BaseException, when: str) -> str:
    frames = [
        (frame.f_code.co_filename, line, frame.f_globals.get("__name__", ""))
        for frame, line in call_stack.frames_of(error)
    ]
    users = [world.name_place(file, line) for file, line, _ in frames if user_code.is_user_file(file)]
    libraries = [name.partition(".")[0] for file, _, name in frames if not user_code.is_user_file(file)]
    library = next(
        (name for name in libraries[::-1] if name not in ("gpumagic", "torch", "__main__", "contextlib")), None
    )
    where = ", ".join(filter(None, [when, f"at {users[-1]}" if users else "", library and f"in `{library}`"]))
    cause = "it ran out of time" if isinstance(error, OutOfTime) else describe(error)
    hubs = [raised for raised in call_stack.causes(error) if type(raised).__module__.startswith("huggingface_hub")]
    if hubs and hubs[-1] is not error:  # A library's own words for it are often about the connection.
        cause = f"{cause.rstrip('.')}. The hub says: {' '.join(str(hubs[-1]).split())[:400].rstrip('.')}"
    if world.held_back and isinstance(error, OSError | EOFError | KeyError):
        cause += f". It got no real answer to {list(world.held_back)[-1]}, since a simulation sends nothing"
    elif isinstance(error, PermissionError) or "permission denied" in " ".join(map(str, error.args)).lower():
        cause += ". A simulation may not change your files or reach other programs, so leave that line out of it"
    return f"The simulation stopped {where}: {cause}".replace(" :", ":")
