"""A bucket under `standin://`: whole objects with flat names, and no folder, rename or lock.

The objects are files in one local directory, so that other processes see them too.
"""

import os
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec


def new_bucket(tmp_path, monkeypatch):
    """The URL of a place in an empty bucket."""
    (tmp_path / "objects").mkdir()
    monkeypatch.setenv("STAND_IN_OBJECTS", str(tmp_path / "objects"))
    return "standin://bucket/grads"


def objects():
    return sorted(map(unquote, os.listdir(os.environ["STAND_IN_OBJECTS"])))


def _file(name):
    return Path(os.environ["STAND_IN_OBJECTS"], quote(name, safe=""))


class StandIn(fsspec.AbstractFileSystem):
    protocol = "standin"
    cachable = False

    def ls(self, path, detail=True, **kwargs):
        if path in self.dircache:  # Like gcsfs, it keeps listings unless it is told not to.
            entries = self.dircache[path]
        else:
            entries = self.dircache[path] = self._list(path)
        return entries if detail else [entry["name"] for entry in entries]

    def _list(self, path):
        kinds = {}
        for name in objects():
            if name == path:
                kinds[name] = "file"
            elif name.startswith(f"{path}/"):
                child, slash, _ = name.removeprefix(f"{path}/").partition("/")
                kinds[f"{path}/{child}"] = "directory" if slash else "file"
        if not kinds:
            raise FileNotFoundError(path)
        return [{"name": name, "type": kind, "size": 0} for name, kind in kinds.items()]

    def cat_file(self, path):
        return _file(path).read_bytes()

    def pipe_file(self, path, value, mode):
        if not path.startswith("bucket/"):
            raise FileNotFoundError(path)
        if mode == "create" and _file(path).exists():
            raise FileExistsError(path)
        upload = _file(path).parent.with_name(uuid.uuid4().hex)
        upload.write_bytes(value)
        upload.replace(_file(path))

    def rm_file(self, path):
        _file(path).unlink(missing_ok=True)


fsspec.register_implementation("standin", StandIn)
