"""Failures in compiled code on several devices: all of them raise, or none does, and nothing hangs.

A mistake here ends the process, so the sharded programs run in one child process, which reports how each one ended.
"""

import json
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import child_environment
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import densor as dn
from densor._common import jax_compat
from densor._common.raising import raise_if, warn_if

HEALTHY = np.array([0.1, 0.1, 0.1, 0.2], np.float32)
FAILING = np.array([0.1, 0.1, 0.1, 1.0], np.float32)  # The last entry is on the last device.


def too_large(x):
    return dn.SolveError(f"{x.max():.1f} is too large")


@jax.jit
def checked(x):
    """The identity below 0.5. It is jitted so that all the programs below share one trace of it."""
    return raise_if(jnp.any(x > 0.5), x, too_large, x)


def solve(y0):
    """y0 / (1 - 3 y0), which blows up from y0 = 1/3."""
    return dn.ode.solve(lambda t, y, _: y * y, y0, 0.0, 3.0).y1


def mesh_of(shape=(2,), kind=AxisType.Auto):
    return jax.make_mesh(shape, ("d", "e")[: len(shape)], (kind,) * len(shape), devices=jax.devices("cpu"))


def sharded(function, shape=(2,), kind=AxisType.Auto):
    mesh, compiled = mesh_of(shape, kind), jax.jit(function)
    return lambda x: compiled(jax.device_put(x, NamedSharding(mesh, P(mesh.axis_names))))


def with_mesh_set(function, kind):
    run = sharded(function, kind=kind)

    def call(x):
        with jax.set_mesh(mesh_of(kind=kind)):
            return run(x)

    return call


def summed(function, shape=(2,), kind=AxisType.Auto, **options):
    """A `shard_map` of `function` along the axis "d", followed by a collective in which a device could be left."""
    mesh = mesh_of(shape, kind)
    local = lambda x: lax.psum(function(x).sum(), "d")  # noqa: E731
    return jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P(), **options)


def mapped(function, shape=(2,), kind=AxisType.Auto, **options):
    return sharded(summed(function, shape, kind, **options), shape, kind)


def on_last_device(function):
    return lambda x: lax.cond(lax.axis_index("d") == 1, function, lambda x: x, x)


def loop(trips, function):
    def run(x):
        count = trips()
        return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, function(s[1])), (0 * count, x))[1]

    return run


def in_field(x):
    """x exp(-x), from a field that calls `checked`. The two devices take different numbers of steps."""
    rtol = jnp.where(lax.axis_index("d") == 0, 1e-4, 1e-6)
    wave = lambda t, y, x: (20 * jnp.sin(20 * jnp.pi * t) - checked(x)) * y  # noqa: E731
    return dn.ode.solve(wave, x, 0.0, 1.0, x, rtol=rtol / 10, atol=1e-8).y1


def slow(x):
    """The identity below 0.5. It takes longer to run than to dispatch, so calls of it queue up."""
    return checked(x + (lax.fori_loop(0, 50_000, lambda _, y: jnp.sin(y), x) > 9))


def traced_outside():
    function = jaxpr_as_fun(jax.make_jaxpr(checked)(HEALTHY[:2]))
    return lambda x: function(x)[0]


def beside_collectives(x):
    """The collectives do not depend on the check, so a device may start one before or after it."""
    others = [lax.pmax(lax.fori_loop(0, n, lambda _, y: jnp.sin(y), x), "d") for n in (1, 3000)]
    return checked(x) + (others[0] > 9) + (others[1] > 9)


def programs():
    """Each program by its name, with the sum of its result on `HEALTHY`, and how it must end on `FAILING`."""
    plain, solved, decayed = HEALTHY.sum(), (HEALTHY / (1 - 3 * HEALTHY)).sum(), (HEALTHY * np.exp(-HEALTHY)).sum()
    each, explicit = jax.vmap(checked), AxisType.Explicit
    by_device = lambda: 1 + 2 * lax.axis_index("d")  # noqa: E731
    scanned = lambda x: lax.scan(lambda x, _: (checked(x), None), x, length=2)[0]  # noqa: E731
    raising = {
        "automatic": lambda: sharded(lambda x: each(x).sum() + (jnp.sin(x).max() > 9)),
        "automatic, mesh set": lambda: with_mesh_set(lambda x: each(x).sum(), AxisType.Auto),
        "explicit": lambda: sharded(lambda x: each(x).sum(), kind=explicit),
        "explicit, mesh set": lambda: with_mesh_set(lambda x: each(x).sum(), explicit),
        "manual": lambda: mapped(checked),
        "manual, untyped": lambda: mapped(checked, check_vma=False),
        "manual, traced outside": lambda: mapped(traced_outside(), check_vma=False),
        "manual, two axes": lambda: mapped(checked, (2, 2)),
        "manual, one device": lambda: mapped(loop(by_device, checked), (1,)),
        "manual, not jitted": lambda: summed(checked),
        "partly manual": lambda: mapped(each, (2, 2), axis_names={"d"}),
        "partly manual, explicit": lambda: mapped(each, (2, 2), explicit, axis_names={"d"}),
        "pmap": lambda: lambda x: jax.pmap(lambda x: lax.psum(checked(x), "d") / 2, "d")(x.reshape(2, 2)),
        "beside collectives": lambda: mapped(beside_collectives),
        "scan": lambda: mapped(scanned),
        "gradient with remat": lambda: mapped(jax.grad(jax.checkpoint(lambda x: (checked(x) ** 2).sum() / 2))),
        "shared cond": lambda: mapped(lambda x: lax.cond(lax.psum(x[0], "d") > 0, checked, lambda x: x, x)),
        "shared while": lambda: mapped(loop(lambda: 1 + lax.pmax(lax.axis_index("d"), "d"), checked)),
    }
    warning = {
        "cond": lambda: mapped(on_last_device(checked)),
        "cond, untyped": lambda: mapped(on_last_device(checked), check_vma=False),
        "cond, partly manual": lambda: mapped(on_last_device(checked), (2, 2), axis_names={"d"}),
        "while": lambda: mapped(loop(by_device, checked)),
        "before and in a cond": lambda: mapped(lambda x: on_last_device(checked)(checked(x))),
        "in and after a while": lambda: mapped(lambda x: checked(loop(by_device, checked)(x))),
    }
    return {
        **{name: (make, plain, "raises") for name, make in raising.items()},
        **{name: (make, plain, "warns") for name, make in warning.items()},
        "before and in a field": (lambda: mapped(lambda x: in_field(checked(x))), decayed, "warns, then raises"),
        "automatic solve": (lambda: sharded(jax.vmap(solve)), solved, "raises"),
        "manual solve": (lambda: mapped(jax.vmap(solve)), solved, "raises"),
    }


def ending(program, x):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            found = {"value": float(np.sum(np.asarray(program(x))))}
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX gives the second once a function has run.
            found = {"error": str(error)}
    return {**found, "warnings": [str(each.message) for each in caught if each.category is dn.DensorWarning]}


def after_unread_calls(count):
    """XLA can deadlock if many calls are queued behind a collective, and the check adds one to this program."""
    run = sharded(jax.shard_map(slow, mesh=mesh_of((count,)), in_specs=P("d"), out_specs=P("d")), (count,))
    unread = [run(HEALTHY) for _ in range(200)]
    return float(unread[-1].sum()), ending(lambda x: run(x).sum(), FAILING)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    for name, (make, _, _) in programs().items():
        program = make()
        print(json.dumps({name: [ending(program, x) for x in (FAILING, HEALTHY, FAILING)]}), flush=True)
    print(json.dumps({f"unread on {count}": after_unread_calls(count) for count in (2, 4)}), flush=True)
    warned = sharded(jax.vmap(lambda x: warn_if(x > 0.5, x, too_large, x)), (4,))
    print(json.dumps({"warn_if": ending(warned, FAILING)}), flush=True)
    # JAX waits at exit for the first call of each function, so the last thing here is a first call that fails.
    print(json.dumps({"last": ending(mapped(lambda x: checked(2 * x), (4,)), FAILING)}), flush=True)


@pytest.fixture(scope="module")
def child():
    environment = child_environment(JAX_PLATFORMS="cpu", PJRT_NPROC="4")
    return subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def endings(child):
    assert child.returncode == 0, f"{child.stdout[-500:]}\n{child.stderr[-4000:]}"
    return {name: found for line in child.stdout.splitlines() for name, found in json.loads(line).items()}


@pytest.mark.parametrize("name", programs())
def test_a_failure_on_one_device_is_told_and_a_healthy_call_still_works(endings, name):
    _, expected, how = programs()[name]
    first, healthy, again = endings[name]
    assert healthy == {"value": pytest.approx(expected, rel=1e-3), "warnings": []}
    for failing in first, again:
        if how == "raises":
            assert ("blows up" if "solve" in name else "1.0 is too large") in failing["error"]
            assert not failing["warnings"]
        else:
            assert "cannot raise inside a `cond`" in failing["warnings"][0] and "1.0 is too" in failing["warnings"][0]
            assert np.isnan(failing["value"]) if how == "warns" else "not finite" in failing["error"]


def test_the_error_names_the_device_that_failed(endings):
    assert "to fail is at d=1." in endings["manual"][0]["error"]
    assert "to fail is at d=1." in endings["partly manual"][0]["error"]
    assert "to fail is at d=3." in endings["last"]["error"]


@pytest.mark.parametrize("count", [2, 4])
def test_many_unread_calls_do_not_deadlock_and_neither_does_using_a_failed_result(endings, count):
    healthy, failing = endings[f"unread on {count}"]
    assert healthy == pytest.approx(HEALTHY.sum())
    if count == 4 and jax.__version_info__ < (0, 12, 2):  # The child has too few threads for a collective on four.
        assert np.isnan(failing["value"]) and "Upgrade to jax" in failing["warnings"][0]
    else:
        assert "1.0 is too large" in failing["error"]


def test_a_sharded_program_warns_once_and_keeps_its_values(endings):
    assert endings["warn_if"] == {"value": pytest.approx(FAILING.sum()), "warnings": ["1.0 is too large"]}


def test_errors_that_were_caught_are_not_logged_or_raised_again_at_exit(child):
    assert child.returncode == 0
    assert "Traceback" not in child.stderr and "too large" not in child.stderr


def test_no_device_raises_if_the_whole_program_cannot_be_found(monkeypatch):
    monkeypatch.setattr(jax_compat, "_program_being_lowered", lambda: None)
    found = ending(mapped(checked), FAILING)
    assert np.isnan(found["value"]) and "1.0 is too large" in found["warnings"][0]


def test_a_warning_that_may_not_become_an_error_is_still_shown():
    program = mapped(on_last_device(checked))
    with warnings.catch_warnings(record=True, action="error", category=dn.DensorWarning) as shown:
        assert np.isnan(program(FAILING))
    assert ["1.0 is too large" in str(each.message) for each in shown] == [True]


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap, jax.jit], ids=["plain", "vmap", "jit"])
@pytest.mark.parametrize(
    "mode",
    [jax.disable_jit, lambda: jax.transfer_guard("disallow"), lambda: jax.numpy_dtype_promotion("strict")],
    ids=["disable_jit", "transfer_guard", "strict"],
)
def test_under_jaxs_strict_modes(mode, transform):
    function = transform(lambda x, limit: raise_if(jnp.any(x > limit), (x, x.astype(int)), too_large, x)[0])
    healthy, failing, limits = jax.device_put((HEALTHY, FAILING, np.full(4, 0.5, np.float32)))
    with mode():
        found = function(healthy, limits)
        with pytest.raises((dn.SolveError, jax.errors.JaxRuntimeError, ValueError), match=r"1\.0 is too large"):
            function(failing, limits).block_until_ready()
    np.testing.assert_array_equal(found, HEALTHY)


if __name__ == "__main__":
    main()
