"""A step's state survives Ctrl-C, and an error says when it has not survived."""

import signal
import sys
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import checkify

import jaxckpt
from jaxckpt import JaxckptError
from jaxckpt._step.driver.runner import Runner


def counting():
    """Each update adds 1 to the weight."""
    step = jaxckpt.train_step(lambda w, x: -(w * x).sum(), optax.sgd(1.0))
    return step, step(step.init(jnp.zeros(())), jnp.ones(1))[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_latest_state_is_whole_wherever_a_signal_comes(number):
    (step, state), x = counting(), jnp.ones(1)
    before, moment, interrupted = signal.signal(number, signal.default_int_handler), 0, True

    def on_event(*_):
        nonlocal events
        if (events := events + 1) == moment:
            signal.raise_signal(number)

    try:
        while interrupted:  # At each call and return in turn.
            moment, events = moment + 1, 0
            try:
                sys.setprofile(on_event)
                step(state, x)
                sys.setprofile(None)
                interrupted = False
                assert events < moment, "The signal was lost."
            except KeyboardInterrupt:
                sys.setprofile(None)
            state = step.latest
            assert state.params == state.step
        assert moment > 20 and signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
        signal.signal(signal.SIGINT, signal.default_int_handler)


def test_init_lets_go_of_the_state_before_and_a_used_up_one_names_the_latest():
    step, first = counting()
    newest = weakref.ref(step(first, jnp.ones(1))[0].params)
    with pytest.raises(JaxckptError, match=r"donated .* step\.latest"):
        step(first, jnp.ones(1))
    assert newest() is step.latest.params
    assert step.init(jnp.zeros(())) is step.latest and newest() is None


def test_a_restored_state_does_not_run_beside_that_of_init(monkeypatch):
    step = jaxckpt.train_step(lambda w, x: -(w * x).sum(), optax.sgd(1.0))
    first = step.init(jnp.zeros(()), batch=jnp.ones(1))
    restored, unused = jax.tree.map(jnp.copy, first), weakref.ref(first.params)
    del first
    run, was_gone = Runner.__call__, []
    monkeypatch.setattr(Runner, "__call__", lambda *x: was_gone.append(not unused()) or run(*x))
    step(restored, jnp.ones(1))
    assert was_gone == [True]


def test_after_a_failed_check_the_latest_state_is_the_one_before():
    def loss(w, x):
        checkify.check(x.sum() > 0, "negative")
        return (w * x).sum()

    step = jaxckpt.train_step(loss, optax.sgd(1.0))
    state, _ = step(step.init(1.0), jnp.ones(1))
    with pytest.raises(ValueError, match="negative"):
        step(state, -jnp.ones(1))
    assert step.latest is state and state.params == 0


@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_callback_that_fails_is_named_as_what_used_up_the_state(good_steps):
    def loss(w, x):
        jax.debug.callback(lambda x: 1 / int(x), x)
        return w * x

    step = jaxckpt.train_step(loss, optax.sgd(1.0))
    state = step.init(1.0)
    for _ in range(good_steps):
        state, _ = step(state, jnp.ones(()))
    with pytest.raises(JaxckptError, match=r"failed while it ran.* used up .*ZeroDivisionError"):
        step(state, jnp.zeros(()))
    assert step.latest is None
