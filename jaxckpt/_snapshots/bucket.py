"""Objects in a bucket, through fsspec, with a writer's token in place of a lock."""

import contextlib
import functools
import posixpath
import re
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from jaxckpt._errors import ConfigError, SnapshotError
from jaxckpt._snapshots.threads import uninterrupted

_T = TypeVar("_T")
_WRITER = ".jaxckpt.writer"


class Bucket:
    """The objects under a URL, by paths relative to it. `Disk` has the same methods.

    A bucket has no lock that ends with its process, and a job that was killed must be able to start
    again. So the newest writer wins: it stores its token, and an earlier one that sees it stops.
    """

    def __init__(self, url: str) -> None:
        import fsspec  # Imported late, so that only users of a bucket wait for it.

        protocol, _, path = url.partition("://")
        if not path.strip("/ ") or re.search(r"[*?\[#]", path):  # A deletion would expand these.
            raise ConfigError(
                f"directory: {url!r} is not a place in a bucket. "
                f"Give one such as '{protocol}://bucket/grads', with none of * ? [ # in it."
            )
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise ConfigError(
                f"directory: the driver for {url!r} is missing ({error.__cause__}). {error}."
            ) from error
        except ValueError as error:
            raise ConfigError(
                f"directory: fsspec has no driver for {url!r}. "
                "Give a path, or a URL such as 'gs://bucket/grads'."
            ) from error
        self._url = url.rstrip("/")
        self.name = repr(self._url)
        self._token = uuid.uuid4().hex.encode()
        self._was_writer = False

    def exists(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        try:
            paths = self._request("", lambda driver, path: driver.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def read(self, path: str) -> bytes:
        """Fetch an object. A failed request raises `ConnectionError`: the object may be intact."""
        try:
            return self._request(path, lambda driver, path: driver.cat_file(path))
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ConnectionError(error.strerror or str(error)) from error

    def create(self, path: str, data: bytes) -> None:
        """Write a new object, and never replace an existing one."""
        try:
            self._upload(path, data, mode="create")
        except FileExistsError as error:
            if self.read(path) != data:  # The driver repeats an upload whose answer was lost.
                raise FileExistsError(f"another writer has written {path}") from error

    def make_folder(self, path: str) -> None:
        """Do nothing: a bucket's folder is only a prefix of its objects' names."""

    def delete(self, path: str) -> None:
        """Remove an object or a whole folder, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self._request(path, lambda driver, path: driver.rm(path, recursive=True))
        # S3's driver does not report an object that it failed to delete.
        if self._request(path, lambda driver, path: driver.find(path)):
            raise OSError(f"{path} could not be deleted")

    def sync(self, folder: str = "") -> None:
        """Do nothing: a change is durable once its request has returned."""

    def locked(self) -> bool:
        """Whether the bucket is known to hold this writer's token."""
        try:
            return self._was_writer and self._newest_writer() == self._token
        except OSError:
            return False

    def lock(self) -> None:
        """Store this writer's token. Raise if a newer writer has taken over."""
        newest = self._newest_writer()
        if newest != self._token:
            if self._was_writer and newest is not None:
                raise SnapshotError(
                    f"Another writer has taken over {self.name}. Use another directory, or if "
                    "that writer has ended, close this store and try again."
                )
            self._upload(_WRITER, self._token, mode="overwrite")
        self._was_writer = True

    def unlock(self) -> None:
        if self.locked():
            with contextlib.suppress(OSError):  # A token that stays keeps no new writer out.
                self.delete(_WRITER)
        self._was_writer = False

    def _newest_writer(self) -> bytes | None:
        try:
            return self.read(_WRITER)
        except FileNotFoundError:
            return None

    def _upload(self, path: str, data: bytes, mode: str) -> None:
        try:
            self._request(path, lambda driver, path: driver.pipe_file(path, data, mode=mode))
        except FileNotFoundError as error:
            raise OSError("the bucket does not exist") from error

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        """The fsspec driver and its path for the URL. Made late, as it looks for credentials."""
        import fsspec

        # A listing from the cache would not show what other processes have done.
        return fsspec.url_to_fs(self._url, use_listings_cache=False)

    def _request(self, path: str, send: Callable[[Any, str], _T]) -> _T:
        """Return `send(driver, the driver's form of path)`. Any failure becomes an `OSError`."""
        try:
            driver, root = self._connection
            # After Ctrl-C a request would go on in the driver's thread, and land at any time.
            return uninterrupted(lambda: send(driver, f"{root}/{path}".rstrip("/")))
        except OSError:
            raise
        except Exception as error:  # Each driver has errors of its own, for HTTP and credentials.
            raise OSError(f"{type(error).__name__}: {error}") from error
