"""Time `fit` against a hand-written `shard_map` step with optax's NaN guard, in a Python loop and in a `scan`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import densor as dn
from benchmarks.measure import best_times, duration, header, in_new_process, on_gpu, ratio, row

# Each model has the widths of its layers, a batch size, and the number of steps in one timed run.
MODELS = [((256, 880, 880, 1), 256, 96), ((8, 27, 27, 1), 32, 4800)]
BATCHES = 16


def mlp(widths):
    keys = jax.random.split(jax.random.key(0), len(widths) - 1)
    pairs = zip(keys, itertools.pairwise(widths), strict=True)
    return [(jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n)) for key, (m, n) in pairs]


def loss(layers, batch, key=None):
    x, y = batch
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return jnp.mean((x @ layers[-1][0] + layers[-1][1] - y) ** 2)


def hand_written(layers, data, inner, steps):
    """Return two ways to train: a Python loop over a jitted step, and a jitted `scan` over all the steps.

    In both, the batches are already on the devices, the buffers are donated, and no loss is read back.
    """
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    replicated, split, stacked_split = PartitionSpec(), PartitionSpec("batch"), PartitionSpec(None, "batch")
    optimizer = optax.apply_if_finite(inner, 10)

    def step(carry, batch):
        layers, state = carry
        value, gradient = jax.lax.pmean(jax.value_and_grad(loss)(layers, batch), "batch")
        updates, state = optimizer.update(gradient, state, layers)
        return (optax.apply_updates(layers, updates), state), value

    def all_steps(carry, stacked):
        return jax.lax.scan(lambda carry, n: step(carry, [x[n] for x in stacked]), carry, jnp.arange(steps) % BATCHES)

    def compiled(function, data_spec):
        specs = {"in_specs": (replicated, data_spec), "out_specs": replicated}
        return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs), donate_argnums=0)

    def start():
        return jax.device_put(jax.tree.map(jnp.copy, (layers, optimizer.init(layers))), NamedSharding(mesh, replicated))

    jitted_step, jitted_scan = compiled(step, split), compiled(all_steps, stacked_split)
    stacked = [x.reshape(BATCHES, -1, x.shape[1]) for x in data]
    batches = jax.device_put(list(zip(*stacked, strict=True)), NamedSharding(mesh, split))
    stacked = jax.device_put(stacked, NamedSharding(mesh, stacked_split))

    def by_loop():
        carry = start()
        for n in range(steps):
            carry, value = jitted_step(carry, batches[n % BATCHES])
            if mesh.size > 1 and n % BATCHES == 0:  # XLA's CPU runtime deadlocks once 32 such calls are queued.
                value.block_until_ready()
        return carry[0]

    def by_scan():
        (model, _), _ = jitted_scan(start(), stacked)
        return model

    return by_loop, by_scan


def _print_row(widths, batch_size, steps, devices):
    jax.config.update("jax_num_cpu_devices", devices)
    x = np.random.default_rng(0).standard_normal((BATCHES * batch_size, widths[0]), np.float32)
    data, layers, inner = (x, np.sin(x[:, :1])), mlp(widths), optax.adam(1e-3)

    def by_fit():
        options = {"key": jax.random.key(0), "steps": steps, "batch_size": batch_size, "progress": False}
        return dn.train.fit(loss, layers, data, inner, **options).model

    runs = [by_fit, *hand_written(layers, data, inner, steps)]
    times = best_times(runs, rounds=2)
    size = sum(x.size for x in jax.tree.leaves(layers))
    losses = ", ".join(f"{loss(run(), data):.1e}" for run in runs)
    step_times = (duration(seconds / steps) for seconds in times)
    row(f"{size:,}", str(jax.device_count()), *step_times, ratio(min(times[1:]) / times[0]), losses)


def against_hand_written():
    header("parameters", "devices", "a step of `fit`", "Python loop", "`scan`", "speed-up on the best", "final losses")
    cpu_devices = (1,) if on_gpu() else (1, 2)  # A run on GPUs does not use these virtual devices.
    for model, devices in itertools.product(MODELS, cpu_devices):
        in_new_process(_print_row, *model, devices)
