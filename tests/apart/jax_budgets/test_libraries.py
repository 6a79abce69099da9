"""Equinox, Optax and several devices."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_support import assert_close, gradient_holds, holds, layer, stack, stack_loss

import elbowroom as er

PARAMS, X = stack()
KEY = jax.random.key(0)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))


@pytest.mark.long
def test_equinox_through_partition():
    params, static = eqx.partition(eqx.nn.MLP(16, 1, 32, 10, jax.nn.silu, key=KEY), eqx.is_array)

    def make(grad):
        def loss(params, x):
            return jnp.square(jax.vmap(eqx.combine(params, static))(x)).mean()

        def step(params, state, x):
            updates, state = OPTIMIZER.update(grad(loss)(params, x)[1], state)
            return eqx.apply_updates(params, updates), state

        return step

    holds(0.5, make, params, OPTIMIZER.init(params), X)


def mesh_of(kind):
    return jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu"))


def spread(mesh, weights=()):
    params = jax.device_put(PARAMS, NamedSharding(mesh, PartitionSpec(*weights)))
    return params, jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))


def scanned(params, x):
    x, _ = jax.lax.scan(lambda x, one: (x + jnp.tanh(x @ one) * x, None), x / 8, jnp.stack(params))
    return jnp.square(x).mean()


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (AxisType.Auto, stack_loss),
        (AxisType.Explicit, scanned),
        pytest.param(AxisType.Auto, scanned, marks=pytest.mark.long),
        pytest.param(AxisType.Explicit, stack_loss, marks=pytest.mark.long),
    ],
)
def test_a_sharded_batch_is_budgeted_per_device(kind, loss):
    with jax.set_mesh(mesh := mesh_of(kind)):
        fitted = gradient_holds(0.4, loss, *spread(mesh))
    assert "2 devices" in str(fitted.report)


@pytest.mark.long
def test_sharded_weights_and_given_shardings():
    mesh = mesh_of(AxisType.Auto)
    rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
    options = {"in_shardings": (rows, rows), "out_shardings": (whole, rows)}
    fitted = gradient_holds(0.5, stack_loss, *spread(mesh, ["data"]), **options)
    assert fitted(PARAMS, X)[1][0].sharding == rows


@pytest.mark.parametrize("loss", [stack_loss, scanned])
@pytest.mark.long
def test_a_gradient_inside_shard_map(loss):
    mesh = mesh_of(AxisType.Auto)

    def make(grad):
        specs = {"in_specs": (PartitionSpec(), PartitionSpec("data")), "out_specs": PartitionSpec()}
        mean = partial(jax.lax.pmean, axis_name="data")
        return jax.shard_map(grad(lambda *args: mean(loss(*args))), mesh=mesh, **specs)

    holds(0.4, make, *spread(mesh))


@pytest.mark.parametrize(
    ("loss", "kind", "check_vma"),
    [
        (stack_loss, AxisType.Auto, False),
        (stack_loss, AxisType.Explicit, True),
        (scanned, AxisType.Auto, True),
    ],
)
@pytest.mark.long
def test_a_shard_map_inside_the_loss(loss, kind, check_vma):
    specs = {"in_specs": PartitionSpec("data"), "out_specs": PartitionSpec()}

    @partial(jax.shard_map, check_vma=check_vma, **specs)
    def sharded_weights(params, x):
        whole = [jax.lax.all_gather(one, "data", tiled=True) for one in params]
        return jax.lax.pmean(loss(whole, x), "data")

    with jax.set_mesh(mesh := mesh_of(kind)):
        gradient_holds(0.5, sharded_weights, *spread(mesh, ["data"]))


@pytest.mark.long
def test_a_shard_map_in_each_layer_that_is_given_one_array_in_two_ways():
    mesh, rows, whole = mesh_of(AxisType.Auto), PartitionSpec("data"), PartitionSpec()

    @partial(jax.shard_map, mesh=mesh, in_specs=(rows, rows, whole), out_specs=rows)
    def mixed(x, part, weight):
        return layer(x, weight) * jnp.cos(jnp.sin(part).sum(0) / 8)

    def loss(params, x):
        for weight in params:
            x = mixed(x, weight, weight)
        return jnp.square(x).mean()

    gradient_holds(0.6, loss, *spread(mesh))


def test_the_same_shapes_on_fewer_devices_are_planned_again():
    args = spread(mesh_of(AxisType.Auto))
    fitted = er.jax.grad(stack_loss, extra="1MB")
    sharded = [fitted(*args) for _ in range(3)][-1]
    before = fitted.report
    assert_close(fitted(*jax.device_put(args, jax.devices("cpu")[1])), sharded)
    assert fitted.report.recomputed_ops > before.recomputed_ops
    assert fitted.report.peak_bytes <= 1 << 20
