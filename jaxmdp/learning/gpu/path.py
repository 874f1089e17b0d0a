"""Choosing between the scan and the GPU kernel. The choice depends on the device and on the step's code alone."""

import dataclasses
import functools
import inspect
import os
import traceback
import warnings
from typing import Any

import jax

from jaxmdp._core import hardware
from jaxmdp._core.pytrees import shapes_of
from jaxmdp._core.tracing import is_traced
from jaxmdp.learning.loop import Plan, Run, program_of

_REMEMBERED_PROGRAMS = 1024


def choose_path(path: str, plan: Plan, run: Run) -> str:
    if path == "scan":
        return path
    device = _device_of(run.key)
    obstacle = device_obstacle(device)
    if obstacle is None:
        plan = dataclasses.replace(plan, record=None, same_step=False, path="kernel")
        leaves, structure = jax.tree.flatten((shapes_of(plan), shapes_of(run.carry, len(run.shape))))
        obstacle = program_obstacle(structure, tuple(leaves), device)
    if obstacle and path == "kernel":
        raise ValueError(f'The kernel cannot run this: {obstacle}. With path="auto" it takes the scan.')
    return "scan" if obstacle else "kernel"


def device_obstacle(device: Any) -> str | None:
    if device.platform == "gpu" and _generation(device) in hardware.SHARED_MEMORY_BYTES:
        return None
    return f"it needs an NVIDIA Hopper or Blackwell GPU, and the device is {device.device_kind}"


def shared_memory(device: Any) -> int:
    return hardware.SHARED_MEMORY_BYTES.get(_generation(device), hardware.SHARED_MEMORY_BYTES["9"])


def _generation(device: Any) -> str:
    return str(getattr(device, "compute_capability", "")).partition(".")[0]


@functools.lru_cache(_REMEMBERED_PROGRAMS)
def program_obstacle(structure: Any, leaves: tuple[jax.ShapeDtypeStruct, ...], device: Any) -> str | None:
    """Why the kernel cannot take this step, or cannot be trusted with it. The second is worth a warning."""
    plan, carry = jax.tree.unflatten(structure, leaves)
    # Mosaic GPU is experimental and changes between versions of JAX, so any failure of it means the scan.
    try:
        # Importing Pallas takes longer than importing all the rest.
        from jaxmdp.learning.gpu import audit, kernel

        # This runs at once, even while the user's `jit` is tracing.
        with jax.core.eval_context(), jax.default_device(device):
            if obstacle := kernel.obstacle(program_of(plan, carry, False), carry, shared_memory(device)):
                return obstacle
            fault = audit.disagreement(plan, carry)
    except Exception as error:
        fault = f"it failed to compile or run ({type(error).__name__}: {str(error).strip()[:500]})"
    if fault:
        warnings.warn(
            f"jaxmdp does not use its GPU kernel for this learner on JAX {jax.__version__}, because {fault}. "
            'The scan gives right results, more slowly. Pass path="scan" to skip this check.',
            RuntimeWarning,
            stacklevel=_users_frame(),
        )
    return fault


def _device_of(x: Any) -> Any:
    """One of this process's devices that holds `x`, or the default device if `x` is traced."""
    if is_traced(x):
        with jax.core.eval_context():
            x = jax.device_put(0)
    return min(x.sharding.addressable_devices, key=lambda device: device.id)


def _users_frame() -> int:
    """The `stacklevel` of the first caller outside `learning`."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(
        level
        for level, file in enumerate(files)
        if not file.startswith(os.path.dirname(os.path.dirname(__file__)))
    )
