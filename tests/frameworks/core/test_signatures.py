"""The positional order and the defaults of Horovod's API. test_api.py has PyTorch's functions."""

import ast
import importlib
import inspect
import pickle
from pathlib import Path

import pytest

import horovod
from horovod.common.process_sets import global_process_set

PS, SCALE = "process_set=global_process_set", "prescale_factor=1.0, postscale_factor=1.0"
COMP, SCOPE = "compression=Compression.none", "ignore_name_scope=False"
DEV = f"device_dense='', device_sparse='', {COMP}"
PREDIVIDE, GROUPS = "gradient_predivide_factor=1.0", "num_groups=0, groups=None"
PASSES = "backward_passes_per_step=1, average_aggregated_gradients=False"
LOCAL = "scale_local_gradients=True"
TAPE = f"gradtape, {DEV}, sparse_as_dense=False, op=Average, {PREDIVIDE}, {GROUPS}, {PS}"
KERAS_START = f"optimizer, name=None, {DEV}, sparse_as_dense=False, {PREDIVIDE}, op=Average"
STATE = {
    f"{{}}.{name}": ""
    for name in ("commit", "check_host_updates", "on_reset", "save", "restore", "sync", "reset")
} | {"{}.register_reset_callbacks": "callbacks", "{}.on_hosts_updated": "timestamp, update_res"}


def state(name):
    return {key.format(name): value for key, value in STATE.items()}


KERAS = {
    "PartialDistributedOptimizer": f"{KERAS_START}, {PASSES}, groups=None, {PS}, "
    f"local_layers=None, {LOCAL}",
    "allreduce": f"value, name=None, average=None, {SCALE}, op=None, {COMP}",
    "allgather": "value, name=None",
    "broadcast": "value, root_rank, name=None",
    "reducescatter": "value, name=None, op=Average",
    "broadcast_global_variables": "root_rank",
    "load_model": f"filepath, custom_optimizers=None, custom_objects=None, {COMP}, "
    "legacy_opts=False",
    "callbacks.BroadcastGlobalVariablesCallback": "root_rank, device='', local_variables=None",
    "callbacks.BroadcastGlobalVariablesCallback.register_local_var": "var",
    "callbacks.MetricAverageCallback": "device=''",
    "callbacks.LearningRateScheduleCallback": "initial_lr, multiplier, start_epoch=0, "
    "end_epoch=None, staircase=True, momentum_correction=True, steps_per_epoch=None",
    "callbacks.LearningRateWarmupCallback": "initial_lr, warmup_epochs=5, "
    "momentum_correction=True, steps_per_epoch=None, verbose=0",
    "callbacks.BestModelCheckpoint": "monitor='val_loss', verbose=0, save_weights_only=False, "
    "mode='auto', save_freq='epoch'",
    "elastic.run": "func",
    "elastic.KerasState": "model, optimizer=None, backend=None",
    **state("elastic.KerasState"),
    "elastic.CommitStateCallback": "state, batches_per_commit=1",
    "elastic.CommitStateCallback.commit": "",
    "elastic.UpdateBatchStateCallback elastic.UpdateEpochStateCallback": "state",
}
IMPORTED = {
    "tensorflow": {
        "allreduce": f"tensor, average=None, {DEV}, op=None, {SCALE}, name=None, {PS}, {SCOPE}",
        "grouped_allreduce": f"tensors, average=None, {DEV}, op=None, {SCALE}, {PS}, {SCOPE}, "
        "name=None",
        "allgather": f"tensor, name=None, {SCOPE}, {PS}",
        "grouped_allgather": f"tensors, name=None, {SCOPE}, {PS}",
        "broadcast": f"tensor, root_rank, name=None, {SCOPE}, {PS}",
        "broadcast_": f"variables, root_rank, name=None, {PS}",
        "alltoall": f"tensor, splits=None, name=None, {SCOPE}, {PS}",
        "reducescatter": f"tensor, device_dense='', {COMP}, op=Average, name=None, {PS}, {SCOPE}, "
        f"{SCALE}",
        "grouped_reducescatter": f"tensors, device_dense='', {COMP}, op=Average, {PS}, {SCALE}",
        "join": "device=-1",
        "size_op process_set_included_op": "process_set_id=0, name=None",
        "local_size_op rank_op local_rank_op": "name=None",
        "broadcast_variables": f"variables, root_rank, {PS}, inplace=False",
        "broadcast_global_variables": "root_rank",
        "BroadcastGlobalVariablesHook": "root_rank, device=''",
        "broadcast_object": f"obj, root_rank=0, session=None, name=None, {PS}",
        "broadcast_object_fn": f"root_rank=0, session=None, name=None, {PS}",
        "allgather_object": f"obj, session=None, name=None, {PS}",
        "DistributedGradientTape": f"{TAPE}, {LOCAL}",
        "PartialDistributedGradientTape": f"{TAPE}, local_layers=None, {LOCAL}",
        "DistributedOptimizer": f"optimizer, name=None, use_locking=False, {DEV}, "
        f"sparse_as_dense=False, backward_passes_per_step=1, op=Average, {PREDIVIDE}, "
        f"average_aggregated_gradients=False, {GROUPS}, {PS}, {LOCAL}",
        "SyncBatchNormalization.__init__": "fused=False",
        "elastic.run": "func",
        "elastic.TensorFlowKerasState": "model, optimizer=None, backend=None",
        "elastic.TensorFlowState": "variables=None, session=None",
        **state("elastic.TensorFlowState"),
    },
    "keras": {**KERAS, "DistributedOptimizer": f"{KERAS_START}, {GROUPS}"},
    "tensorflow.keras": {
        **KERAS,
        "DistributedOptimizer": f"{KERAS_START}, {PASSES}, {GROUPS}, {PS}, {LOCAL}",
    },
    "torch.elastic": {
        "run": "func",
        "TorchState": "model=None, optimizer=None",
        **state("TorchState"),
        "ElasticSampler": "dataset, shuffle=True, seed=0",
        "ElasticSampler.record_batch": "batch_idx, batch_size",
        "ElasticSampler.set_epoch": "epoch",
        "ElasticSampler.load_state_dict": "state_dict",
        "ElasticSampler.reset ElasticSampler.state_dict state.get_handler_registry": "",
        "state.set_handler_registry": "registry",
        "state.StateHandler state.StateHandler.set_value": "value",
    },
    "data": {"AsyncDataLoaderMixin": "async_loader_queue_size=64, debug_data_loader=False"},
    "runner.elastic.discovery": {
        "FixedHosts FixedHosts.set": "host_slots",
        "HostDiscoveryScript": "discovery_script, slots",
        "HostDiscovery.find_available_hosts_and_slots": "",
    },
}

NAMED = "name=None, priority=0"
EXECUTABLE = "executable_cls=None, executable_args=None, executable_kwargs=None"
SPARK_OUTPUT = "env=None, stdout=None, stderr=None, verbose=1, nics=None, "
SPARK_OUTPUT += "prefix_output_with_timestamp=False"
STORE = "train_path=None, val_path=None, test_path=None, runs_path=None, save_runs=True, "
STORE += "storage_options=None, checkpoint_filename=None"
# These need packages that the default environment lacks, so their source is read instead.
PARSED = {
    "mxnet/mpi_ops": {
        "allreduce allreduce_": f"tensor, average=None, {NAMED}, {SCALE}, {PS}, op=None",
        "grouped_allreduce grouped_allreduce_": f"tensors, average=None, {NAMED}, {SCALE}, {PS}, "
        "op=None",
        "allgather": f"tensor, {NAMED}, {PS}",
        "grouped_allgather": f"tensors, {NAMED}, {PS}",
        "broadcast broadcast_": f"tensor, root_rank, {NAMED}, {PS}",
        "alltoall": f"tensor, splits=None, {NAMED}, {PS}",
        "reducescatter": f"tensor, op=Average, {NAMED}, {PS}, {SCALE}",
        "grouped_reducescatter": f"tensors, op=Average, {NAMED}, {PS}, {SCALE}",
    },
    "mxnet/_training": {
        "broadcast_parameters": "params, root_rank=0, prefix=None",
        "DistributedOptimizer": f"optimizer, {PREDIVIDE}, num_groups=0, {PS}",
        "DistributedTrainer": f"params, optimizer, optimizer_params=None, {COMP}, {PREDIVIDE}, "
        f"prefix=None, num_groups=0, {PS}",
    },
    "ray/runner": {
        "RayExecutor.create_settings": "timeout_s=30, ssh_identity_file=None, ssh_str=None, "
        "placement_group_timeout_s=100, nics=None",
        "RayExecutor": "settings, num_workers=None, num_hosts=None, num_workers_per_host=1, "
        "cpus_per_worker=1, use_gpu=False, gpus_per_worker=None, use_current_placement_group=True, "
        "min_workers=None, max_workers=None, reset_limit=None, cooldown_range=None, "
        "elastic_timeout=600, override_discovery=True",
        "RayExecutor.start": f"{EXECUTABLE}, extra_env_vars=None",
        "RayExecutor.run": "fn, args=None, kwargs=None, callbacks=None",
        "RayExecutor.execute": "fn, callbacks=None",
        "RayExecutor.run_remote": "fn, args=None, kwargs=None",
        "RayExecutor.execute_single": "fn",
        "RayExecutor.shutdown": "",
    },
    "ray/elastic": {
        "ElasticRayExecutor.create_settings": "min_num_proc=1, max_num_proc=None, "
        "reset_limit=None, elastic_timeout=600, timeout_s=30, ssh_identity_file=None, nics=None, "
        "min_np=None, max_np=None",
        "ElasticRayExecutor": "settings, use_gpu=False, cpus_per_slot=1, gpus_per_slot=None, "
        "env_vars=None, override_discovery=True",
        "ElasticRayExecutor.start": "",
        "ElasticRayExecutor.run": "worker_fn, callbacks=None",
        "RayHostDiscovery": "use_gpu=False, cpus_per_slot=1, gpus_per_slot=1",
    },
    "ray/elastic_v2": {"RayHostDiscovery": "use_gpu=False, cpus_per_worker=1, gpus_per_worker=1"},
    "ray/worker": {
        "BaseHorovodWorker": "world_rank=0, world_size=1",
        "BaseHorovodWorker.update_env_vars": "env_vars",
        "BaseHorovodWorker.start_executable": EXECUTABLE,
        "BaseHorovodWorker.execute": "func",
        "BaseHorovodWorker.set_queue": "queue",
    },
    "spark/runner": {
        "run": "fn, args=(), kwargs=None, num_proc=None, start_timeout=None, use_mpi=None, "
        f"use_gloo=None, extra_mpi_args=None, {SPARK_OUTPUT}, executable=None",
        "run_elastic": "fn, args=(), kwargs=None, num_proc=None, min_num_proc=None, "
        "max_num_proc=None, start_timeout=None, elastic_timeout=None, reset_limit=None, "
        f"{SPARK_OUTPUT}, min_np=None, max_np=None",
    },
    "spark/common/store": {
        "Store": f"prefix_path, {STORE}",
        "Store.create": "prefix_path",
        "Store.get_train_data_path Store.get_val_data_path Store.get_test_data_path": "idx=None",
        "Store.get_run_path Store.get_checkpoint_path Store.get_logs_path Store.sync_fn": "run_id",
        "Store.get_checkpoints": "run_id, suffix='.ckpt'",
        "Store.write_text": "path, text",
        "Store.to_remote": "run_id, dataset_idx",
    },
    "spark/common/backend": {
        "SparkBackend": "num_proc=None, env=None",
        "Backend.run SparkBackend.run": "fn, args=(), kwargs=None, env=None",
    },
    "spark/common/_estimator": {"HorovodEstimator.fit_on_parquet": "params=None, dataset_idx=None"},
    "spark/common/datamodule": {
        "DataModule": "train_dir, val_dir, num_train_epochs=1, has_val=True, train_batch_size=32, "
        "val_batch_size=32, shuffle=True, transform_fn=None, inmemory_cache_all=False, "
        "cur_shard=0, shard_count=1, schema_fields=None, storage_options=None, "
        "steps_per_epoch_train=1, steps_per_epoch_val=1, verbose=True"
    },
}


def each_name(table):
    return {name: expected for names, expected in table.items() for name in names.split()}


def spell(parameter):
    default = parameter.default
    if default is parameter.empty:
        return parameter.name
    if default is global_process_set:
        return f"{parameter.name}=global_process_set"
    if getattr(default, "__name__", None) == "NoneCompressor":
        return f"{parameter.name}=Compression.none"
    if (parameter.name, default) == ("op", 0):
        return "op=Average"
    return f"{parameter.name}={default!r}"


@pytest.mark.parametrize("module", IMPORTED)
def test_signatures(module):
    actual = {}
    for name in each_name(IMPORTED[module]):
        found = importlib.import_module(f"horovod.{module}")
        for part in name.split("."):
            found = getattr(found, part)
        assert inspect.isfunction(found) or inspect.isclass(found), name
        if "." not in name:
            assert pickle.loads(pickle.dumps(found)) is found
        listed = inspect.signature(found).parameters.values()
        positional = [p for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
        actual[name] = ", ".join(map(spell, positional))
    assert actual == each_name(IMPORTED[module])


def parsed_signature(tree, name):
    for part in [*name.split("."), "__init__"]:
        if not isinstance(tree, ast.FunctionDef):
            [tree] = [node for node in tree.body if getattr(node, "name", None) == part]
    names = [each.arg for each in tree.args.args if each.arg not in ("self", "cls")]
    defaults = [f"={ast.unparse(each)}" for each in tree.args.defaults]
    return ", ".join(map(str.__add__, names, [""] * (len(names) - len(defaults)) + defaults))


@pytest.mark.parametrize("path", PARSED)
def test_signatures_in_source(path):
    tree = ast.parse((Path(horovod.__file__).parent / f"{path}.py").read_text())
    expected = each_name(PARSED[path])
    assert {name: parsed_signature(tree, name) for name in expected} == expected


@pytest.mark.ranks()
def test_a_deprecation_names_the_line_of_the_caller():
    hvd = importlib.import_module("horovod.torch")
    with pytest.warns(DeprecationWarning, match="average") as caught:
        hvd.allreduce(importlib.import_module("torch").ones(1), True)
    assert caught[0].filename == __file__
