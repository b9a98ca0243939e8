"""A download is made in the overlay. Once it is finished, the notebook's process adds it to the user's cache."""

import functools
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gpumagic.dryrun.files import hollow_weights
from gpumagic.dryrun.files.overlay import Overlay
from gpumagic.dryrun.outside.notebook_process import notebook_process
from gpumagic.internals.on_import import wrap_on_import


@dataclass(frozen=True)
class Download:
    """One of the files that a finished download made. With `link`, it is a link that says that."""

    stand_in: str
    real: str
    link: str | None

    def publish(self) -> None:
        """It never replaces anything, and never leaves half a file."""
        target = Path(self.real)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        with suppress(OSError):
            if not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    if self.link:
                        draft.symlink_to(self.link)
                    else:
                        shutil.copyfile(self.stand_in, draft)
                    draft.replace(target)
                finally:
                    draft.unlink(missing_ok=True)


def _publish(files: list[Download]) -> None:
    for file in files:
        file.publish()


def install(overlay: Overlay) -> None:
    def into_hub_cache(*_: Any, local_dir: Any = None, **__: Any) -> bool:
        return local_dir is None

    def into_torch_cache(url: str, dst: str, *_: Any, **__: Any) -> bool:
        return Path(dst).resolve().is_relative_to(Path(torch.hub.get_dir()).resolve())

    from_the_hub = ("huggingface_hub.file_download", "hf_hub_download")
    wrap_on_import(*from_the_hub, functools.partial(_published, overlay, into_hub_cache))
    wrap_on_import(*from_the_hub, functools.partial(hollow_weights.instead_of, overlay))
    wrap_on_import("torch.hub", "download_url_to_file", functools.partial(_published, overlay, into_torch_cache))


def _branch_names(overlay: Overlay, path: str) -> list[str]:
    """The hub notes which commit a branch is at before the download begins. Offline, nothing is found without that."""
    repository, is_snapshot, _ = path.rpartition(f"{os.sep}snapshots{os.sep}")
    folder = overlay.real(os.path.join(repository, "refs")) if is_snapshot else None
    stand_in = Path(overlay.stand_in(folder or ""))
    return [os.path.join(folder, file.relative_to(stand_in)) for file in stand_in.rglob("*")] if folder else []


def _published(overlay: Overlay, is_for_cache: Any, download: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        made = overlay.thread.made = list[str]()
        try:
            path = download(*args, **kwargs)
        finally:
            overlay.thread.made = None
        wanted = is_for_cache(*args, **kwargs)
        with overlay.direct():
            made += _branch_names(overlay, os.fspath(path or ""))
            files = [Download(overlay.stand_in(real), real, overlay.links.get(real)) for real in dict.fromkeys(made)]
            files = [
                download
                for download in files
                if wanted and os.path.isfile(download.stand_in) and ".lock" not in download.real
            ]
            if files:
                notebook_process.run(_publish, sorted(files, key=lambda file: file.link is not None))
            real = overlay.real(path, follow=False)
            # Native code will read the path that this returns.
            return overlay.for_reading(real) if real and not os.path.exists(real) else path

    return call
