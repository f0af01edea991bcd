"""Field types of a stream's saved state, which is JSON with arrays in base64 npy, never a pickle.

The state's dataclass fields are stored under their names, or their `Field(alias=...)`.
"""

import base64
import io
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from tmdiag.base.arrays import Array, Bits
from tmdiag.machine.machine import Machine

Records = Array
"""A structured array (n_samples,) of `StreamConfig.record_dtype`."""


def unpack_record_bits(records: Records, n_bits: int) -> Bits:
    return np.unpackbits(records["bits"], axis=1, count=n_bits)


def _dump_array(array: Array) -> str:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def _load_array(text: str) -> Array:
    return np.asarray(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


def _dump_machine(machine: Machine) -> dict[str, Any]:
    min_state, max_state = machine.settings.state_range
    states = _dump_array(machine.states.astype(np.min_scalar_type(min(min_state, -max_state - 1))))
    return {"states": states, "weights": _dump_array(machine.weights), "dice": machine.rng_position}


def _load_machine(saved: dict[str, Any], info: ValidationInfo) -> Machine:
    """`info.context` is a machine with the stream's settings and seed."""
    assert isinstance(info.context, Machine)
    machine = info.context.copy()
    machine.states, machine.weights = _load_array(saved["states"]), _load_array(saved["weights"])
    machine.rng_position = saved["dice"]
    return machine


SavedArray = Annotated[Array, PlainValidator(_load_array), PlainSerializer(_dump_array)]
SavedMachine = Annotated[Machine, PlainValidator(_load_machine), PlainSerializer(_dump_machine)]
