"""Every public function says what it takes, returns and raises, and has an example that runs."""

import doctest
import enum
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from jaxckpt._step.driver.train_step import TrainStep


def public_items():
    items = {name: getattr(jaxckpt, name) for name in jaxckpt.__all__} | {"TrainStep": TrainStep}
    items |= {f"nnx.{name}": getattr(jaxckpt.nnx, name) for name in jaxckpt.nnx.__all__}
    for name, item in items.items():
        if not inspect.isclass(item):
            yield name, item
        elif not issubclass(item, enum.Enum | Exception):
            yield name, item
            for method in vars(item):
                is_public = not method.startswith("_") or method == "__call__"
                if is_public and inspect.isfunction(getattr(item, method)):
                    yield f"{name}.{method}", getattr(item, method)


ITEMS = dict(public_items())
RAISE_NOTHING = {
    *(f"GradientCheckpointer.{name}" for name in ("latest", "stats", "plot", "close")),
    *("Plan.plot", "Plan.plot_frontier", "TrainState.replace"),
}


@pytest.mark.parametrize("name", [name for name in ITEMS if inspect.isfunction(ITEMS[name])])
def test_a_function_describes_its_arguments_and_result(name):
    signature, text = inspect.signature(ITEMS[name]), inspect.getdoc(ITEMS[name])
    arguments = text.partition("Args:")[2]
    assert [
        each for each in signature.parameters if each != "self" and f"{each}: " not in arguments
    ] == []
    assert ("Returns:" in text) == (signature.return_annotation is not None)
    assert ("Raises:" in text) != (name in RAISE_NOTHING)


@pytest.mark.parametrize("name", ITEMS)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = {"jax": jax, "jnp": jnp, "optax": optax, "jaxckpt": jaxckpt}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(ITEMS[name]), known, name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert results.attempted
    assert not results.failed
