"""In place of downloading a model's weights, make a file that has their header and a hole."""

import json
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from gpumagic.dryrun.files.overlay import Overlay
from gpumagic.dryrun.world import world

_PASSED_ON = ("repo_type", "revision", "token")
_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64", torch.bool: "BOOL"}


def instead_of(overlay: Overlay, download: Callable[..., Any]) -> Callable[..., Any]:
    """`download` is the hub's `hf_hub_download`. A file that is in the cache already is used as it is."""

    def call(repo_id: str, filename: str, **options: Any) -> Any:
        import huggingface_hub as hub

        name = "/".join(filter(None, [options.get("subfolder"), filename]))
        is_offline = options.get("local_files_only") or hub.constants.HF_HUB_OFFLINE
        if not name.endswith(".safetensors") or is_offline or options.get("local_dir") or options.get("dry_run"):
            return download(repo_id, filename, **options)
        given = {key: options.get(key) for key in _PASSED_ON}
        place = {key: options.get(key) for key in ("cache_dir", "revision", "repo_type")}
        if isinstance(cached := hub.try_to_load_from_cache(repo_id, name, **place), str):
            with overlay.direct():
                real = overlay.real(cached, follow=False)
                return overlay.for_reading(real) if real else cached
        url = hub.hf_hub_url(repo_id, name, repo_type=given["repo_type"], revision=given["revision"])
        commit = hub.get_hf_file_metadata(url, token=given["token"]).commit_hash  # It raises the hub's own reason.
        folder = hub.file_download.repo_folder_name(repo_id=repo_id, repo_type=given["repo_type"] or "model")
        path = Path(options.get("cache_dir") or hub.constants.HF_HUB_CACHE, folder, "snapshots", commit or "main", name)
        header = hub.parse_safetensors_file_metadata(repo_id, name, **given)
        world.note(f"Read only the shapes of the weights of `{repo_id}`, and did not download them")
        return _written(overlay, path, header)

    return call


def _written(overlay: Overlay, path: Path, header: Any) -> str:
    """In the overlay, where the libraries look for it, and from where it never reaches the user's cache."""
    entries = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
        for name, tensor in header.tensors.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with overlay.direct():
        stand_in = overlay.for_writing(overlay.real(path) or os.fspath(path), keeps_contents=False)
        _write(stand_in, entries, header.metadata)
    return stand_in


def write_like(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        dtype = _DTYPES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    _write(path, entries, {"format": "pt"})


def _write(path: str | Path, entries: dict[str, Any], metadata: object) -> None:
    text = json.dumps(entries | ({"__metadata__": metadata} if metadata else {})).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + max((entry["data_offsets"][1] for entry in entries.values()), default=0))
