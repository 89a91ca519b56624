"""Tells a Hub id from a local path, and fetches a checkpoint's files into the Hub's cache. None of them is code."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _files
from ._tokenizer import needed

OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download"  # those of `hf_hub_download`

_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<inside>\w.*))?")
_SUFFIXES = ".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".st"
_FOLDER_FILE = re.compile(r"(\w*model)(?:-\d+-of-\d+)?(\.\w+)")


def locate(name: str | os.PathLike[str], beside: Sequence[str] = (), **options: Any) -> Path:
    """Return the local file or folder. From the Hub, it comes with those of the files `beside` that are there."""
    if unknown := [option for option in options if option not in OPTIONS]:
        raise TypeError(f"{unknown[0]} is no option. Those for the Hub are {', '.join(OPTIONS)}")
    if (path := Path(name).expanduser()).exists():
        return path
    found = _ID.fullmatch(name) if isinstance(name, str) else None
    if not found or found["repository"].lower().endswith(_SUFFIXES):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if Path(path.parts[0]).is_dir():
        raise FileNotFoundError(f"there is no {path}. Since {path.parts[0]} is a folder here, the Hub was not asked")
    repository = _Repository(found["repository"], options)
    try:
        return repository.fetch_checkpoint(Path(found["inside"] or ""), beside)
    except Exception as error:  # the library's errors, and its HTTP client's, share no narrower class
        raise FileNotFoundError(f"there is no local {name}, and the Hub did not give it: {error}") from error


class _Repository:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = name, options
        self.hub, self.errors = needed("huggingface_hub"), needed("huggingface_hub.errors")

    def fetch_checkpoint(self, inside: Path, beside: Sequence[str]) -> Path:
        if inside.suffix.lower() not in _SUFFIXES:
            folder, path = inside, self._fetch_folder(inside, _files.FOLDER_WEIGHTS)
        else:
            folder, path = inside.parent, self._fetch(inside)
            if (weights := _FOLDER_FILE.sub(r"\1\2", inside.name)) in _files.FOLDER_WEIGHTS:
                self._fetch_folder(folder, [weights])
        for name in beside:
            with suppress(self.errors.EntryNotFoundError):
                self._fetch(folder / name)
        return path

    def _fetch_folder(self, folder: Path, forms: Sequence[str]) -> Path:
        self._fetch_unless_absent(folder / "config.json")
        failure: Exception = FileNotFoundError("it has no folder of weights: name a file, as in org/name/model.pth")
        for form in forms:
            for name in form, f"{form}.index.json":
                try:
                    path = self._fetch(folder / name)
                except self.errors.EntryNotFoundError as error:  # Offline, a later form may be in the cache.
                    failure = error if isinstance(error, self.errors.LocalEntryNotFoundError) else failure
                    continue
                for shard in _files.shards(path.parent, form) if name != form else ():
                    self._fetch(folder / shard.relative_to(path.parent))
                return path.parent
        raise failure

    def _fetch_unless_absent(self, file: Path) -> None:
        """To be out of reach is not to be absent: the file might change what the model computes."""
        try:
            self._fetch(file)
        except self.errors.LocalEntryNotFoundError:
            place = {option: self.options.get(option) for option in ("cache_dir", "revision")}
            if self.hub.try_to_load_from_cache(self.name, file.as_posix(), **place) is None:  # nor known to be absent
                raise
        except self.errors.EntryNotFoundError:
            pass

    def _fetch(self, file: Path) -> Path:
        path = Path(self.hub.hf_hub_download(self.name, file.as_posix(), **self.options))
        self.options["revision"] = path.parents[len(file.parts) - 1].name  # so that all files are of one commit
        return path
