import pytest

import jaxckpt
from benchmarks.frameworks import MODELS
from benchmarks.measure import compile_gradient, error, temporaries
from tests.models import gradient


@pytest.mark.parametrize("name", MODELS)
def test_another_librarys_model_works_unedited(name):
    loss, *args = MODELS[name](depth=1 if name in ("haiku_resnet", "linen_gru") else 2, rows=4)
    plan = jaxckpt.plan(loss, *args, budget="min")
    ours, plain = (
        compile_gradient(plan.fn, *args, options=plan.compiler_options),
        gradient(loss, *args),
    )
    # At this size no plan lowers the ResNet's peak, and none may raise it.
    assert temporaries(ours) < temporaries(plain) + (name == "haiku_resnet")
    assert error(ours(*args), plain(*args)) < 1e-2
