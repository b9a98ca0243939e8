"""Send libraries that open files from C, C++ or Rust to the overlay. Python never sees those calls."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from gpumagic.dryrun.files.overlay import LARGEST_COPY, Overlay
from gpumagic.dryrun.files.python_calls import note_skipped
from gpumagic.internals.on_import import wrap_on_import


class _Path(NamedTuple):
    """Where a function's path is among its arguments. A `mode` of None means that the next argument is the mode."""

    position: int
    keyword: str
    mode: str | None


_SKIP = "skip"
"""For functions that would read the contents of simulated tensors."""
_FUNCTIONS = {
    "safetensors.torch": {"save_file": _Path(1, "filename", _SKIP), "save_model": _Path(1, "filename", _SKIP)},
    "safetensors": {"safe_open": _Path(0, "filename", "r")},
    "safetensors.numpy": {"save_file": _Path(1, "filename", "w"), "load_file": _Path(0, "filename", "r")},
    "torch.jit": {"save": _Path(1, "f", _SKIP)},
    "torch.jit._script": {"RecursiveScriptModule.save": _Path(1, "f", _SKIP)},
    "torch.jit._trace": {"TopLevelTracedModule.save": _Path(1, "f", _SKIP)},
    "torch.export": {"save": _Path(1, "f", _SKIP)},
    "torch.onnx": {"export": _Path(2, "f", _SKIP)},
    "torch.autograd.profiler": {"profile.export_chrome_trace": _Path(1, "path", "w")},
    "pandas.io.parquet": {"to_parquet": _Path(1, "path", "w"), "read_parquet": _Path(0, "path", "r")},
    "pyarrow": {
        "memory_map": _Path(0, "path", None),
        "create_memory_map": _Path(0, "path", "w"),
        "input_stream": _Path(0, "source", "r"),
        "output_stream": _Path(0, "source", "w"),
    },
    "pyarrow.ipc": {"new_file": _Path(0, "sink", "w"), "new_stream": _Path(0, "sink", "w")},
    "pyarrow.csv": {"write_csv": _Path(1, "output_file", "w"), "read_csv": _Path(0, "input_file", "r")},
    "pyarrow.feather": {"write_feather": _Path(1, "dest", "w"), "read_table": _Path(0, "source", "r")},
    "pyarrow.parquet.core": {
        "ParquetWriter.__init__": _Path(1, "where", "w"),
        "ParquetFile.__init__": _Path(1, "source", "r"),
        "write_to_dataset": _Path(1, "root_path", "w"),
        "read_table": _Path(0, "source", "r"),
    },
    "polars": {f"DataFrame.write_{kind}": _Path(1, "file", "w") for kind in ("parquet", "csv", "ipc", "json")},
    "tokenizers": {"Tokenizer.save": _Path(1, "path", "w")},
    "h5py": {"File.__init__": _Path(1, "name", None)},
    "cv2": {"imwrite": _Path(0, "filename", "w"), "imread": _Path(0, "filename", "r")},
    "soundfile": {"SoundFile.__init__": _Path(1, "file", None)},
    "torchvision.io": {name: _Path(1, "filename", _SKIP) for name in ("write_png", "write_jpeg")},
}


def install(overlay: Overlay) -> None:
    for module, functions in _FUNCTIONS.items():
        for name, path in functions.items():
            wrap_on_import(module, name, functools.partial(_redirected, overlay, path))
    wrap_on_import("numpy", "memmap.__new__", functools.partial(_mapped_privately, overlay))
    for module in ("sqlite3.dbapi2", "sqlite3"):
        wrap_on_import(module, "connect", functools.partial(_connected_to_a_copy, overlay))


def _redirected(overlay: Overlay, path: _Path, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        file = args[path.position] if path.position < len(args) else kwargs.get(path.keyword)
        mode = path.mode or kwargs.get("mode") or next(iter(args[path.position + 1 :]), "r")
        if mode == _SKIP:
            return note_skipped(overlay, "writing", file)
        with overlay.direct():
            if (real := overlay.real(file)) and "://" not in str(file):
                if mode in ("r", "rb"):
                    file = overlay.for_reading(real)
                else:
                    note_skipped(overlay, "writing", file)
                    file = overlay.for_writing(real, keeps_contents="w" not in mode)
        if path.position < len(args):
            return function(*args[: path.position], file, *args[path.position + 1 :], **kwargs)
        return function(*args, **kwargs | ({path.keyword: file} if path.keyword in kwargs else {}))

    return call


def _mapped_privately(overlay: Overlay, new: Callable[..., Any]) -> Callable[..., Any]:
    """With mode "c" an array has the file's contents, whatever its size, and changes stay in memory."""

    def call(kind: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any) -> Any:
        with overlay.direct():
            is_users = (real := overlay.real(filename)) and overlay.for_reading(real) == real
        return new(kind, filename, dtype, "c" if is_users and mode in ("r+", "readwrite") else mode, *args, **kwargs)

    return call


def _connected_to_a_copy(overlay: Overlay, connect: Callable[..., Any]) -> Callable[..., Any]:
    def call(database: Any, *args: Any, **kwargs: Any) -> Any:
        text = os.fsdecode(database)
        file = unquote(urlsplit(text).path) if text.startswith("file:") else text
        with overlay.direct():
            real = None if file in ("", ":memory:") or "mode=memory" in text else overlay.real(file)
            if real and os.path.isfile(found := overlay.for_reading(real)) and os.path.getsize(found) > LARGEST_COPY:
                database, kwargs = f"file:{quote(found)}?immutable=1", kwargs | {"uri": True}
            elif real:
                note_skipped(overlay, "writing", file)
                database = overlay.for_writing(real)
                if os.path.exists(f"{real}-wal"):  # It has the latest rows.
                    overlay.for_writing(f"{real}-wal")
        return connect(database, *args, **kwargs)

    return call
