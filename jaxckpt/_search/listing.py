"""Compiling one program, and keeping its text."""

import contextlib
import zlib
from typing import Any

import jax

from jaxckpt._common import error_text
from jaxckpt._search.executables import kept_on_disk


class Listing:
    """A compiled program as scheduled HLO, for pictures. It is never read from disk, because an
    edit that only moves the user's lines would leave it stale."""

    def __init__(
        self, lowered: jax.stages.Lowered, options: dict[str, Any], is_final: bool
    ) -> None:
        self._lowered, self._options = lowered, options
        self.is_final = is_final  # Whether the program is compiled as it is to be run.
        self._packed: bytes | None = None

    def compile(self) -> jax.stages.Compiled:
        with kept_on_disk(reads=False) if self.is_final else contextlib.nullcontext():
            compiled = self._lowered.compile(self._options)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not every back end gives one.
            if text := compiled.as_text():
                self._packed = zlib.compress(text.encode(), 1)
        return compiled

    def text(self, may_compile: bool) -> str | None:
        """The HLO, or None if it is not at hand, or if the compiler runs out of memory."""
        if self._packed is None and may_compile:
            try:
                self.compile()
            except jax.errors.JaxRuntimeError as error:
                if not error_text.is_out_of_memory(error):
                    raise
        return None if self._packed is None else zlib.decompress(self._packed).decode()
