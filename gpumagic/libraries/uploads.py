"""Let the clients of the hub, wandb, mlflow and fsspec believe that what they send has arrived.

Nothing here is needed to stop them. They only expect more of a server than the stand-in's empty answer.
"""

import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gpumagic.dryrun.outside import web
from gpumagic.dryrun.outside.notebook_process import notebook_process
from gpumagic.dryrun.world import world
from gpumagic.internals.on_import import after_import, wrap_on_import
from gpumagic.internals.patches import replace
from gpumagic.libraries.running import is_a

_COMMITS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "preupload_lfs_files")
_LOCAL_STORES = {"file", "local", "memory"}
_STORE_WRITES = ("pipe", "pipe_file", "put", "put_file", "touch", "rm", "rm_file", "makedirs", "mkdir", "rmdir")
_STORE_READS = ("cat", "cat_file", "exists", "info", "isdir", "isfile", "ls", "get", "get_file")
_repositories: set[str] = set()
"""Those that the cell seems to have made."""


def live_wandb_config() -> dict[str, Any] | None:
    """In the notebook's process: the settings of the run that an earlier cell began."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None else dict(run.config)


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Once unpickled, a run would attach itself to the live one."""
    if is_a(value, "wandb", "Run"):
        return _offline_run, (dict(value.config),)
    return (_offline_config, (dict(value),)) if is_a(value, "wandb", "Config") else None


def prepare_simulation(wandb_config: dict[str, Any] | None) -> None:
    os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ.pop("WANDB_SERVICE", None)
    after_import("wandb", functools.partial(_switch_off_wandb, wandb_config))
    after_import("huggingface_hub.hf_api", _pretend_commits)
    wrap_on_import("huggingface_hub.file_download", "hf_hub_download", _knowing_new_repositories)
    wrap_on_import("huggingface_hub.utils._auth", "_get_token_from_google_colab", lambda _: _notebooks_token)
    wrap_on_import("fsspec.spec", "_Cached.__call__", _with_writes_kept_here)
    web.answers["/api/2.0/mlflow/"] = _mlflow_answer


def _offline_run(config: dict[str, Any]) -> Any:
    wandb = __import__("wandb")
    return wandb.run or wandb.init(config=config)


def _offline_config(config: dict[str, Any]) -> Any:
    return _offline_run(config).config


def _switch_off_wandb(config: dict[str, Any] | None, wandb: Any) -> None:
    init = wandb.init

    def disabled(*args: Any, **kwargs: Any) -> Any:
        run = init(*args, **kwargs | {"mode": "disabled", "settings": None})
        run.log = wandb.log = lambda *_, **__: world.hold_back("what was logged to wandb")
        return run

    replace(wandb, init=disabled, login=lambda *_, **__: True)
    if config is not None:
        disabled(config=config)


def _mlflow_answer() -> dict[str, Any]:
    """Its client takes the fields that it asked for, and ignores the others."""
    common = {"experiment_id": "0", "lifecycle_stage": "active"}
    run = common | {"run_id": "0" * 32, "status": "RUNNING", "artifact_uri": tempfile.gettempdir()}
    return {"experiment_id": "0", "experiment": common | {"name": "simulated"}, "run": {"info": run}, "run_info": run}


@functools.cache
def _notebooks_token() -> str | None:
    """Colab keeps it behind the notebook's front end, which only the kernel can ask."""
    return notebook_process.run(_token)


def _token() -> str | None:
    import huggingface_hub

    return huggingface_hub.get_token()


def _pretend_commits(module: Any) -> None:
    def create_repo(api: Any, repo_id: str, **options: Any) -> Any:
        world.hold_back("uploads to the Hugging Face hub")
        _repositories.add(repo_id := repo_id if "/" in repo_id else f"simulated/{repo_id}")
        return module.RepoUrl(f"{api.endpoint}/{repo_id}", endpoint=api.endpoint)

    def commit(api: Any, *_: Any, run_as_future: bool = False, **__: Any) -> Any:
        world.hold_back("uploads to the Hugging Face hub")
        info = module.CommitInfo("https://huggingface.co/simulated/model/commit/0", "", "", "0")
        future: Future[Any] = Future()
        future.set_result(info)
        return future if run_as_future else info

    for name, method in ({"create_repo": create_repo} | dict.fromkeys(_COMMITS, commit)).items():
        setattr(module.HfApi, name, method)
        setattr(module, name, getattr(module.api, name))


def _knowing_new_repositories(download: Callable[..., Any]) -> Callable[..., Any]:
    """A new repository has no model card yet. The real hub would say that there is no such repository."""

    def call(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if repo_id in _repositories:
            raise sys.modules["huggingface_hub.errors"].LocalEntryNotFoundError(f"`{repo_id}` was only simulated")
        return download(repo_id, *args, **kwargs)

    return call


def _with_writes_kept_here(make: Callable[..., Any]) -> Callable[..., Any]:
    def call(kind: Any, *args: Any, **kwargs: Any) -> Any:
        store = make(kind, *args, **kwargs)
        protocols = {kind.protocol} if isinstance(kind.protocol, str) else set(kind.protocol)
        is_wrapper = "fs" in inspect.signature(kind.__init__).parameters or "fo" in kwargs
        if protocols.isdisjoint(_LOCAL_STORES) and not is_wrapper and not store.__dict__.get("asynchronous"):
            _Written(store, min(protocols)).attach()
        return store

    return call


class _Written:
    """What the cell wrote to a remote store. It lies in fsspec's store in memory, where the cell can read it back."""

    def __init__(self, store: Any, protocol: str) -> None:
        self._store, self._protocol, self._memory = store, protocol, sys.modules["fsspec"].filesystem("memory")

    def attach(self) -> None:
        if "open" not in vars(self._store):  # fsspec hands out the same object again.
            for name in ("open", *_STORE_WRITES, *_STORE_READS):
                setattr(self._store, name, functools.partial(self._call, name, getattr(self._store, name)))

    def _call(self, name: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        at = int(name.startswith("put"))
        if len(args) <= at or not isinstance(args[at], str | os.PathLike):
            return real(*args, **kwargs)
        path = f"/{self._protocol}/{self._store._strip_protocol(args[at]).replace('://', '/').lstrip('/')}"
        mode = (args[1] if args[1:] else kwargs.get("mode", "rb")) if name == "open" else "rb"
        if name in _STORE_WRITES or "r" not in mode:
            world.hold_back(f"writes to a store of the kind `{self._protocol}`")
            if name.startswith("rm") and not self._memory.exists(path):
                return None
        elif not self._memory.exists(path):
            return real(*args, **kwargs)
        return getattr(self._memory, name)(*args[:at], path, *args[at + 1 :], **kwargs)
