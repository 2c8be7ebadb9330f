"""Turns a Keras optimizer into a distributed one."""

from __future__ import annotations

import collections
import numbers
import types
import weakref
from typing import Any

from horovod._keras.options import Options, one_or_many
from horovod._keras.synchronizer import Distributed, Synchronizer
from horovod._keras.versions import Keras, inner, keras_of

_instances: collections.Counter[type] = collections.Counter()


def distribute(optimizer: Any, **options: Any) -> Any:
    """Returns a distributed optimizer with the configuration and the state of this one.

    `options` are the keywords of DistributedOptimizer.
    """
    keras = _keras_of_optimizer(optimizer)
    copy = _fresh_copy(keras, optimizer)
    keras.copy_state(optimizer, copy)
    _convert(keras, copy, options)
    return copy


def distribute_in_place(model: Any, **options: Any) -> None:
    """Makes the optimizer of a compiled model distributed, and keeps its state."""
    keras = _keras_of_optimizer(model.optimizer)
    if isinstance(inner(model.optimizer), Distributed):
        raise ValueError("the model's optimizer is distributed already")
    _convert(keras, model.optimizer, options)
    keras.avoid_xla(model)
    keras.backend.clear_traces(model)


def _keras_of_optimizer(optimizer: Any) -> Keras:
    keras = keras_of(type(optimizer))
    if keras is None or not isinstance(optimizer, keras.optimizer_types):
        raise ValueError(f"expected a Keras optimizer, not {optimizer!r}")
    return keras


def _plain_class(optimizer: Any) -> Any:
    kind = type(optimizer)
    return kind.__bases__[1] if isinstance(optimizer, Distributed) else kind


def _fresh_copy(keras: Keras, optimizer: Any) -> Any:
    """Goes through the config, which cannot carry a user's own schedule or a function."""
    original = inner(optimizer)
    schedule = keras.schedule(original)
    if schedule is not None:
        placeholder = keras.module.optimizers.schedules.ExponentialDecay(0.0, 1, 1.0)
        keras.replace_schedule(original, placeholder)
    try:
        config = optimizer.get_config()
    finally:
        if schedule is not None:
            keras.replace_schedule(original, schedule)
    # A LossScaleOptimizer's config only names the class within it.
    kind, utils = _plain_class(original), keras.module.utils
    with utils.custom_object_scope({utils.get_registered_name(kind): kind}):
        copy = _plain_class(optimizer).from_config(config)
    if schedule is not None:
        keras.adopt_schedule(inner(copy), schedule)
    for name, value in vars(original).items():
        # get_config() omits these, and that of a subclass may omit any setting.
        is_setting = not name.startswith("_") and name != "built" and _is_plain(value)
        # A patched method would step the original, whose gradients are not reduced.
        is_setting = is_setting and not callable(getattr(type(original), name, None))
        if is_setting or name.startswith("_exclude_from_weight_decay"):
            object.__setattr__(inner(copy), name, value)
    return copy


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, (numbers.Number, str, types.FunctionType))


def _convert(keras: Keras, optimizer: Any, arguments: dict[str, Any]) -> None:
    # A LossScaleOptimizer stays what it is, like the one that compile() would add.
    target = inner(optimizer)
    base = _plain_class(target)
    name = arguments.pop("name", None) or f"Distributed{base.__name__}"
    options = Options(name, **arguments)
    options.local_layers = one_or_many(
        options.local_layers, keras.module.layers.Layer, "local_layers must be a Keras layer"
    )
    keras_accumulates = getattr(target, "gradient_accumulation_steps", None)
    if keras_accumulates and options.backward_passes_per_step > 1:
        raise ValueError("pass backward_passes_per_step or gradient_accumulation_steps, not both")
    _set_class(target, _subclass(keras, base, options), keras, options)
    if target is not optimizer:
        object.__setattr__(optimizer, "register_local_var", target.register_local_var)


def _subclass(keras: Keras, base: Any, options: Options) -> type:
    """Each optimizer gets a class of its own, so that from_config() knows the options."""

    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__dict__["_horovod"] = Synchronizer(keras, options)
        base.__init__(self, *args, **kwargs)
        _set_class(self, kind, keras, options)

    members = {"__init__": initialize, "__module__": "horovod._keras", "__doc__": base.__doc__}
    if "_keras_api_names" in vars(base):  # The name under which Keras 2 saves a public class.
        members["_keras_api_names"] = base._keras_api_names
    kind: type = type(base)(base.__name__, (keras.mixin(base), base), members)
    return kind


def _set_class(optimizer: Any, kind: type, keras: Keras, options: Options) -> None:
    synchronizer = optimizer.__dict__["_horovod"] = Synchronizer(keras, options)
    object.__setattr__(optimizer, "__class__", kind)
    trained = keras.trained_variables(optimizer)
    if trained:
        synchronizer.build(optimizer, trained)
    # A saved model names the plain class, and so loads wherever Keras does. The entry goes with the
    # last instance, or it would keep the layers and variables among the options alive.
    names, name = keras.saved_names(kind.__bases__[1])
    if name is not None:
        names[kind] = name
        _instances[kind] += 1
        weakref.finalize(optimizer, _release, names, kind)


def _release(names: dict[type, str], kind: type) -> None:
    _instances[kind] -= 1
    if not _instances[kind]:
        del _instances[kind], names[kind]
