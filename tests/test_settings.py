import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointerConfig, Config, ConfigError, MemoryOptimizationConfig


@pytest.mark.parametrize("name", ["NoSync", "no-sync", "no_sync", "NO_SYNC", " no sync "])
def test_a_member_is_named_in_any_spelling(name):
    assert Config(sync=name).sync is jaxckpt.GradSyncStrategy.NO_SYNC


def test_the_checkpointing_strategies_have_their_numbers():
    strategy = jaxckpt.GradientCheckpointingStrategy
    assert (strategy.BALANCED, strategy.DISABLED) == (0, 1)
    assert Config(checkpointing=1).checkpointing is strategy.DISABLED


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8GiB", 8 * 2**30),
        ("1.5 GB", 1_500_000_000),
        ("512mib", 512 * 2**20),
        ("4.35MB", 4_350_000),
        (" 1e3 ", 1000),
        (2e9, 2_000_000_000),
        (np.int64(7), 7),
        ("MIN", "min"),
        ("device", "device"),
    ],
)
def test_sizes_become_bytes(size, expected):
    assert MemoryOptimizationConfig(max_memory_usage=size).max_memory_usage == expected


@pytest.mark.parametrize(
    ("kind", "field", "value", "says"),
    [
        (MemoryOptimizationConfig, "max_memory_usage", -1, "negative"),
        (MemoryOptimizationConfig, "max_memory_usage", "-1GiB", "negative"),
        (MemoryOptimizationConfig, "max_memory_usage", 0.5, "less than one byte"),
        (MemoryOptimizationConfig, "max_memory_usage", "8 Gibb", "Did you mean 'GiB'"),
        (MemoryOptimizationConfig, "max_memory_usage", "minimum", '"min"'),
        (MemoryOptimizationConfig, "max_memory_usage", True, "not a size"),
        (MemoryOptimizationConfig, "max_memory_usage", float("nan"), "not a size"),
        (MemoryOptimizationConfig, "enable_tensor_reuse", "no", "True or False"),
        (MemoryOptimizationConfig, "checkpoint_compute_threshold", -2, "negative"),
        (MemoryOptimizationConfig, "pool_frequency_threshold", 1.5, "whole number"),
        (CheckpointerConfig, "max_checkpoints", 0, "at least 1"),
        (CheckpointerConfig, "clip_norm", float("nan"), "not a number"),
        (Config, "clip_norm", 0, "not positive"),
        (Config, "checkpointing", "balansed", "Did you mean 'balanced'"),
        (Config, "checkpointing", jaxckpt.GradSyncStrategy.NO_SYNC, "not one of"),
        (Config, "microbatches", "many", '"auto"'),
        (Config, "compute_dtype", "int8", "bfloat16"),
        (Config, "memory", {"max_memory": 1}, "Did you mean 'max_memory_usage'"),
    ],
)
def test_a_bad_value_names_its_field(kind, field, value, says):
    with pytest.raises(ConfigError, match=f"^{field}: .*{says}"):
        kind(**{field: value})


def test_equal_settings_are_equal_however_they_were_written():
    words = Config(clip_norm="1e-3", compute_dtype=jnp.float16, memory={"max_memory_usage": "1KiB"})
    numbers = Config(
        clip_norm=0.001, compute_dtype="float16", memory=MemoryOptimizationConfig(1024)
    )
    assert len({words, numbers}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        words.clip_norm = 2


def test_errors_share_a_base_and_survive_pickling():
    assert issubclass(ConfigError, ValueError)
    for kind in (ConfigError, jaxckpt.BudgetError, jaxckpt.SnapshotError):
        assert issubclass(kind, jaxckpt.JaxckptError)
    assert pickle.loads(pickle.dumps(jaxckpt.BudgetError("too small", 7))).smallest_bytes == 7
