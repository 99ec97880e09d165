"""For `benchmarks.device`: a Llama's training steps on packed rows, beside an expert's."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from benchmarks import workloads
from benchmarks.device_plans import real_peak, sample
from benchmarks.expert import head_in_chunks
from benchmarks.measure import GIB, error
from benchmarks.state import MIXED
from jaxckpt._targets.target import find_target

OPTIMIZER = optax.adamw(3e-4)
# As shares of a row.
DOCUMENTS = np.array([0, 0.1, 0.45, 0.5, 0.8])
# The rows and their length, on an accelerator and on a CPU.
BATCHES = {"llama": ((8, 2048), (2, 512)), "long": ((2, 8192), (1, 1024))}
BATCHES["streamed"] = BATCHES["llama"]


def random_like(shapes):
    leaves, treedef = jax.tree.flatten(shapes)
    pairs = zip(jax.random.split(jax.random.key(0), len(leaves)), leaves, strict=True)
    # Gains are near 1, so that attention has a part in the gradient.
    return treedef.unflatten(
        jax.random.normal(key, x.shape, x.dtype) * 0.02 + (x.ndim == 1 or x.shape[-2] == 2)
        for key, x in pairs
    )


def documents_like(tokens):
    batch = np.random.default_rng(0).integers(1, 1000, tokens.shape, np.int32)
    batch[:, (DOCUMENTS * (tokens.shape[1] - 1)).astype(int)] = 0
    return batch


def llama(name, **edits):
    """The loss, a function that makes its weights, and a batch."""
    is_cpu = jax.default_backend() == "cpu"
    size, (rows, length) = "tiny" if is_cpu else "0.2b", BATCHES[name][is_cpu]
    edits = {"attend": workloads.packed} | edits
    loss, shapes, tokens = workloads.llama(size, rows=rows, length=length, **edits)
    return loss, functools.partial(random_like, shapes), documents_like(tokens)


def by_cudnn(q, k, v, tokens):
    """`workloads.packed` on these batches, with the offsets that a data loader would give."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    rows, length = tokens.shape
    offsets = np.tile([*DOCUMENTS * length, -1], (rows, 1)).astype(np.int32)
    lengths = np.diff(offsets[:, :-1], append=length).astype(np.int32)
    packing = {
        "q_seqlen": lengths,
        "kv_seqlen": lengths,
        "q_offsets": offsets,
        "kv_offsets": offsets,
    }
    scale = q.shape[-1] ** -0.5
    return dot_product_attention(q, k, v, scale=scale, mask_type=MaskType.PADDING_CAUSAL, **packing)


def by_hand(name, dtype=jnp.bfloat16, **edits):
    """A step in mixed precision with no jaxckpt in it, its first state, and the batch."""
    loss, make_params, batch = llama(name, score=head_in_chunks, **edits)
    optimizer = optax.chain(optax.clip_by_global_norm(MIXED["clip_norm"]), OPTIMIZER)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        def narrow(params):
            return loss(optax.tree.cast(params, dtype), batch)

        value, grads = jax.value_and_grad(narrow)(state[0])
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), {"loss": value}

    params = jax.jit(make_params)()
    return step, (params, optimizer.init(params)), batch


def by_an_expert(name):
    """cuDNN packs on Hopper and later. Elsewhere, a checkpoint makes room for plain attention."""
    device = jax.devices()[0]
    packs = device.platform == "gpu" and float(device.compute_capability) >= 9
    return by_hand(name, **({"attend": by_cudnn} if packs else {"wrap": jax.checkpoint}))


def planned(name):
    """A streamed state is put on the host here. To search for one takes a dozen compilations."""
    loss, make_params, batch = llama(name)
    step = jaxckpt.train_step(loss, OPTIMIZER, budget="device", **MIXED)
    if name != "streamed":
        return step, step.init(make_params, batch=batch), batch

    def to_host(x):
        return jax.device_put(x, x.sharding.with_memory_kind("pinned_host")) if x.ndim > 1 else x

    return step, jax.tree.map(to_host, step.init(make_params)), batch


def trained(step, state, batch, steps=8):
    """The first gradient, as Adam's mean holds it, the last loss, and the seconds of a step."""
    state, _ = step(state, batch)
    moments = state.opt_state if isinstance(state, jaxckpt.TrainState) else state[1]
    gradient = jax.tree.map(sample, optax.tree.get(moments, "mu"))
    del moments
    start = time.perf_counter()
    for _ in range(steps):
        state, metrics = step(state, batch)
    jax.block_until_ready(state)
    return gradient, float(metrics["loss"]), (time.perf_counter() - start) / steps


def exact_gradient(name):
    return trained(*by_hand(name, jnp.float32, wrap=jax.checkpoint), steps=1)[0]


def keep_compilations(folder):
    """So that the second process times no kernel, and its peak is the step's own."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_step(name, folder):
    keep_compilations(folder)
    start = time.perf_counter()
    step, state, batch = planned(name)
    step.compile(state, batch)
    print(str(step.plan(state, batch)).partition("\n\n")[0], flush=True)
    yield f"{name}, planning", {"seconds": time.perf_counter() - start}, {}


def run_step(name, folder):
    """The first gradient, and the figures and checks of the step's row."""
    keep_compilations(folder)
    step, state, batch = planned(name)
    plan = step.plan(state, batch)
    gradient, loss, seconds = trained(step, state, batch)
    figures = {"ms": 1e3 * seconds, "loss": loss, "planned_gib": plan.peak_bytes / GIB}
    figures |= {"real_gib": real_peak() / GIB} if real_peak() else {}
    figures |= {"host_gib": plan.host_bytes / GIB} if plan.host_bytes else {}
    return gradient, figures, {"peak": real_peak() <= 1.02 * plan.peak_bytes}


def run_packed(name, folder):
    ours, figures, checks = run_step(name, folder)
    yield f"{name}, planned", figures, checks
    theirs, loss, seconds = trained(*by_an_expert(name))
    ratio, is_cpu = figures["ms"] / 1e3 / seconds, jax.default_backend() == "cpu"
    compared = {"ms": 1e3 * seconds, "loss": loss, "ours_over_it": ratio}
    yield f"{name}, by an expert", compared, {"time": ratio <= 1 or is_cpu}  # Too small there.
    exact = exact_gradient(name)
    errors = {"ours": error(ours, exact), "experts": error(theirs, exact)}
    yield f"{name}, from float32", errors, {"gradient": errors["ours"] <= 3 * errors["experts"]}


def has_a_host():
    return bool(find_target().hardware.host_bytes_per_second)


def compile_streamed(folder):
    return compile_step("streamed", folder) if has_a_host() else ()


def run_streamed(folder):
    if has_a_host():
        ours, figures, checks = run_step("streamed", folder)
        yield "streamed", figures, checks
        distance = error(ours, exact_gradient("streamed"))  # 16 bits give a few hundredths.
        yield "streamed, from float32", {"ours": distance}, {"gradient": distance <= 0.1}
