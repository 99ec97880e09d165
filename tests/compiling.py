"""Compiling the tests' programs in less time."""

import collections
import copy
import hashlib
import inspect
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from jax._src import compiler  # Nothing public sees both `jit`'s compilations and `Lowered`'s.

NEWER_GENERATOR = "xla_cpu_use_fusion_emitters"
_NAMES = re.compile(r'^module @\S+|jax\.result_info = "[^"]*"')
_MOST_KEPT = 200  # Each kernel of an executable takes memory maps, of which a process has 65,000.
_PARAMETERS = ["backend", "module", "executable_devices", "options", "host_callbacks"]
_NICENESS, _BUSY_SECONDS = 10, 10


def _with_defaults(options, defaults):
    options = copy.deepcopy(options)
    options.env_option_overrides = sorted((defaults | dict(options.env_option_overrides)).items())
    return options


class CompilingOnce:
    """Gives a program the executable of an earlier one with the same text, options and devices.

    JAX knows a program by its Python function, so it compiles a plan's program again for the test
    that checks it. Its persistent cache would too, since the two differ in their names."""

    def __init__(self, flags, minds_source_lines=False):
        """`flags` are the options that `XLA_FLAGS` sets for every program."""
        self.minds_source_lines = minds_source_lines
        self.uses_older_generator = False  # Only jax 0.10 has it. It builds no MLIR contexts.
        self._flags, self._may_yield, self._busy_until = flags, False, 0
        self._compile = getattr(compiler, "backend_compile_and_load", None)
        self._kept, self._lock = collections.OrderedDict(), threading.Lock()

    def install(self):
        """Under a release of JAX that has changed that function, the tests are only slower."""
        if self._compile and list(inspect.signature(self._compile).parameters) == _PARAMETERS:
            compiler.backend_compile_and_load = self

    def __call__(self, backend, module, devices, options, callbacks):
        if backend.platform != "cpu":
            return self._compile(backend, module, devices, options, callbacks)
        if self.uses_older_generator:
            options = _with_defaults(options, {NEWER_GENERATOR: False})
        args = backend, module, devices, options, callbacks
        if callbacks:  # The executable holds these functions, which the text does not show.
            return self._compile_behind_the_pool(*args)
        key = self._digest(module, options), devices
        with self._lock:
            executable = self._kept.pop(key, None)
        executable = executable or self._compile_behind_the_pool(*args)
        with self._lock:
            self._kept[key] = executable
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
        return executable

    def _digest(self, module, options):
        text = module.operation.get_asm(enable_debug_info=self.minds_source_lines)
        options = _with_defaults(options, self._flags)
        return hashlib.sha256(_NAMES.sub("", text).encode() + options.SerializeAsString()).digest()

    def _compile_behind_the_pool(self, *args):
        """XLA hands each fusion to a pool of threads, and builds a new MLIR context for it unless
        the pool has finished with an earlier one. With no core to spare the pool falls behind, and
        those contexts take a fifth of the time. So the pool gets the higher priority."""
        if not self._may_yield:  # The pool inherits the priority of the first compilation.
            executable = self._compile(*args)
            self._may_yield = sys.platform == "linux"  # Elsewhere all threads share one priority.
            return executable
        if self.uses_older_generator or time.monotonic() < self._busy_until:
            return self._compile(*args)
        began, worked = time.monotonic(), time.process_time()
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)) as thread:
            executable = thread.submit(self._compile, *args).result()
        # A low priority gives way to other programs too, so it is no use on a busy machine.
        if time.monotonic() - began > 0.1 + 3 * (time.process_time() - worked):
            self._busy_until = time.monotonic() + _BUSY_SECONDS
        return executable
