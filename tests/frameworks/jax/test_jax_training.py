"""The Optax optimizer and the state that ranks share, against one process with the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import horovod.jax as hvd

pytestmark = pytest.mark.ranks("3")
N = 3
# For each of four steps and each rank: five rows of two features and a target.
DATA = np.random.default_rng(0).normal(size=(4, N, 5, 3)).astype(np.float32)
START = {"w": np.float32([1, -1]), "b": np.float32(0.5)}


def loss(params, batch):
    return jnp.mean((batch[..., :2] @ params["w"] + params["b"] - batch[..., 2]) ** 2)


def train(optimizer, batches, compile=jax.jit):
    @compile
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params, state = START, optimizer.init(START)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), actual, expected)


def clipped():
    """Clipping is not linear, so it shows that gradients are reduced first."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-5), ({"gradient_predivide_factor": 4, "compression": hvd.Compression.fp16}, 2e-3)],
)
def test_parameters_and_state_match_one_process(options, tolerance):
    ours = train(hvd.DistributedOptimizer(clipped(), **options), DATA[:, hvd.rank()])
    assert_close(ours, train(clipped(), DATA), tolerance)
    assert len(set(hvd.allgather_object(np.asarray(ours[0]["w"]).tobytes()))) == 1


@pytest.mark.parametrize(
    ("compile", "options", "scale"),
    [
        (jax.jit, {"op": hvd.Sum}, 2 * N),
        pytest.param(
            lambda f: f, {"average_aggregated_gradients": True}, 1, marks=pytest.mark.slow
        ),
    ],
    ids=["jit", "eager"],
)
def test_accumulation(compile, options, scale):
    inner = optax.sgd(0.1 / scale, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(inner, backward_passes_per_step=2, **options)
    # A pass that takes no step involves no other rank.
    if hvd.rank() == 0:
        assert_close(train(optimizer, DATA[:1, 0], compile)[0], START, 0)
    params, _ = train(optimizer, DATA[:, hvd.rank()], compile)
    assert_close(params, train(optax.sgd(0.1, momentum=0.9), DATA.reshape(2, -1, 3))[0])


def test_adasum_adds_orthogonal_updates_and_extra_arguments_pass():
    inner = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda g, state, params, *, rate: (jnp.sign(g) * rate, state)
    )
    optimizer = hvd.DistributedOptimizer(inner, op=hvd.Adasum)
    updates, _ = optimizer.update(np.eye(N, dtype=np.float32)[hvd.rank()] * 7, (), rate=2.0)
    assert updates.tolist() == [2] * N


def test_a_rank_outside_the_process_set_trains_alone():
    hvd.init(process_sets="dynamic")
    pair = hvd.add_process_set([0, 1])
    ours = train(hvd.DistributedOptimizer(optax.sgd(0.1), process_set=pair), DATA[:, hvd.rank()])
    assert_close(ours, train(optax.sgd(0.1), DATA[:, :2] if pair.included() else DATA[:, 2]))
    hvd.remove_process_set(pair)


def test_bad_arguments():
    with pytest.raises(TypeError, match="GradientTransformation"):
        hvd.DistributedOptimizer(optax.sgd)
    for options in (
        {"backward_passes_per_step": 0},
        {"op": hvd.Max},
        {"gradient_predivide_factor": 0},
        {"gradient_predivide_factor": 2, "op": hvd.Sum},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            hvd.DistributedOptimizer(optax.sgd(0.1), **options)


def mixed_tree(value):
    return {
        "array": jax.device_put(np.full(2, value, jnp.bfloat16), jax.devices()[0]),
        "key": jax.random.key(value),
        "host": np.float64([value + 2**-40]),
        "step": value,
        "label": str(value),
        "state": optax.ScaleByAdamState(jnp.asarray(np.int32(value)), None, ()),
    }


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert type(got) is type(wanted) and np.all(got == wanted)
        for attribute in ("dtype", "weak_type", "_committed"):
            assert getattr(got, attribute, None) == getattr(wanted, attribute, None)


def test_broadcast_parameters_keeps_the_type_of_each_leaf():
    tree, function = hvd.broadcast_parameters((mixed_tree(hvd.rank()), loss), root_rank=1)
    assert_same(tree, mixed_tree(1))
    assert function is loss
    with pytest.raises(hvd.HorovodMismatchError, match="parameters"):
        hvd.broadcast_parameters([jnp.ones(1)] * hvd.rank(), 0)


def test_a_commit_outlives_donation():
    state = hvd.elastic.JaxState(params={"w": jnp.ones(3)}, step=0)
    state.commit()
    state.params = jax.jit(lambda p: {"w": p["w"] + 1}, donate_argnums=0)(state.params)
    for _ in range(2):
        state.step = 5
        state.restore()
        assert state.params["w"].tolist() == [1, 1, 1] and state.step == 0
        state.params["w"].delete()


def test_sync_gives_rank_0s_state_even_to_a_rank_with_another_structure():
    def make(value):
        return {**mixed_tree(value), "weak": jnp.asarray(float(value))}

    state = hvd.elastic.JaxState(tree=make(hvd.rank() + 7))
    state.sync()
    assert_same(state.tree, make(7))
    lazy = hvd.elastic.JaxState(tree={"w": jnp.ones(2)} if hvd.rank() == 0 else None)
    lazy.sync()
    assert lazy.tree["w"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", [hvd.elastic.JaxState, hvd.elastic.ObjectState])
@pytest.mark.parametrize("commits", [False, True], ids=["returns", "commits"])
def test_a_failure_inside_jit_restores_the_last_commit(kind, commits):
    step = jax.jit(lambda total: total + hvd.allreduce(1, op=hvd.Sum))
    starts = []

    @hvd.elastic.run
    def function(state):
        starts.append(int(state.total))
        state.total = step(state.total)
        state.commit()
        if len(starts) == 1 and hvd.rank() == 1:
            raise hvd.HorovodInternalError("this rank leaves the others inside a step")
        # Nothing looks at this result, so only commit() or run() can notice its failure.
        state.total = step(state.total)
        if commits:
            state.commit()

    state = kind(total=jnp.int32(0))
    function(state)
    assert starts == [0, 3] and state.total == 9


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("fails", [True, False], ids=["reset", "second run"])
def test_every_ranks_part_of_an_accumulation_is_kept(op, fails):
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0), op=op, backward_passes_per_step=2)
    gradient = {f"w{op}": jnp.full(2, -hvd.rank(), "float32")}
    state = hvd.elastic.JaxState(optimizer=optimizer.init(gradient), passes=0)

    @hvd.elastic.run
    def one_pass(state):
        updates, state.optimizer = optimizer.update(gradient, state.optimizer)
        state.passes += 1
        if fails and state.passes == 1:
            state.commit()
            if hvd.rank() == 1:
                raise hvd.HorovodInternalError("this rank leaves, and the others' call fails")
            hvd.allreduce(1)
        return updates

    while state.passes < 2:
        updates = one_pass(state)
    assert updates[f"w{op}"].tolist() == [2 if op == hvd.Average else 6] * 2


def test_a_commit_within_adasums_accumulation_is_refused():
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0), op=hvd.Adasum, backward_passes_per_step=2)
    gradient = {"adasum": jnp.ones(2)}
    state = hvd.elastic.JaxState(optimizer=optimizer.update(gradient, optimizer.init(gradient))[1])
    with pytest.raises(ValueError, match="commit after a pass that steps"):
        state.commit()
