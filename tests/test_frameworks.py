import jax
import pytest

import jaxckpt
from benchmarks.frameworks import MODELS, diffrax_ode, haiku_resnet, normal
from benchmarks.measure import compile_gradient, error, temporaries
from tests.models import gradient

BUILDERS = [build for build in MODELS.values() if build is not diffrax_ode]  # See test_vmapped.py.


def haiku_blocks(depth, rows):
    """The blocks of Haiku's ResNet, without the four stages that take long to compile."""
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(x):
        norm = {"create_scale": True, "create_offset": True, "decay_rate": 0.9}
        for _ in range(depth):
            x = hk.nets.ResNet.BlockV2(8, 1, False, norm, bottleneck=False)(x, True, False)
        return x

    images = normal(rows, 32, 32, 8)
    params, state = jax.jit(model.init)(jax.random.key(0), images[:1])
    return lambda p, x: (model.apply(p, state, x)[0] ** 2).mean(), params, images


def planned_and_plain_temporaries(loss, *args):
    plan = jaxckpt.plan(loss, *args, budget="min")
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    plain = gradient(loss, *args)
    assert error(ours(*args), plain(*args)) < 1e-2
    return temporaries(ours), temporaries(plain)


@pytest.mark.parametrize(
    "build",
    [haiku_blocks if build is haiku_resnet else build for build in BUILDERS],
    ids=lambda build: build.__name__,
)
@pytest.mark.slow
def test_another_librarys_model_works_unedited(build):
    ours, plain = planned_and_plain_temporaries(*build(depth=1, rows=4))
    assert ours < plain


@pytest.mark.manual
def test_haikus_whole_resnet_works_unedited():
    ours, plain = planned_and_plain_temporaries(*haiku_resnet(depth=1, rows=4))
    assert ours <= plain  # At this size no plan lowers the peak, and none may raise it.
