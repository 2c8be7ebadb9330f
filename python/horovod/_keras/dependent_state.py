"""Finds what Keras changes in a step besides the trained variables, which a join() must copy.

A tape or an optimizer does not know the layers, so they are found through gc.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from typing import Any

from horovod._keras import variables
from horovod._keras.synchronizer import synchronizers
from horovod._keras.versions import Keras, inner, load
from horovod._variables import joining, registry


def find(group: registry.VariableGroup) -> dict[str, Any]:
    versions = [load(package) for package in ("keras", "tf_keras") if package in sys.modules]
    return joining.unique(pair for keras in versions for pair in _search(keras, group))


def _search(keras: Keras, group: registry.VariableGroup) -> Iterator[tuple[str, Any]]:
    weights, identify = group.variables, keras.backend.identify
    if not all(isinstance(each, keras.variable_types) for each in weights):
        return
    local = [each for each in weights if registry.is_exempt(each)]
    indices = {identify(v): index for index, v in enumerate(weights) if not registry.is_exempt(v)}
    for each in gc.get_objects():
        if issubclass(type(each), keras.optimizer_types):
            known = [indices.get(identify(v)) for v in keras.trained_variables(each)]
            known += [indices.get(identify(v)) for v in weights if keras.slots(each, v)]
            known += [0 for part in synchronizers(each) if group in part.variable_groups]
            if found := [index for index in known if index is not None]:
                kind = f"{type(each).__name__}.{type(inner(each)).__name__}.{min(found)}"
                own = {identify(weight) for weight in weights}
                state = variables.shared_variables(keras, weights, each, local)
                state = [variable for variable in state if identify(variable) not in own]
                yield from ((f"{kind}.{i}", variable) for i, variable in enumerate(state))
        elif issubclass(type(each), keras.module.layers.Layer) and getattr(each, "built", False):
            # Moving statistics belong to the shared variables of the layers around them.
            anchors = [indices.get(identify(v)) for v in each.trainable_weights]
            if anchors and None not in anchors:
                others = variables.assignable(each.non_trainable_weights)
                key = f"{type(each).__name__}.{anchors[0]}.{len(anchors)}"
                yield from ((f"{key}.{i}", variable) for i, variable in enumerate(others))
