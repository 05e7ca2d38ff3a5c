"""Refuses the steps that a CUDA graph would replay wrongly, since a replay runs no Python."""

import torch


def refuse_capture(*, automatic: bool, reads_scale: bool, waits: bool) -> None:
    """Call this only for CUDA tensors: a build without CUDA cannot answer."""
    if not torch.cuda.is_current_stream_capturing():
        return
    if automatic:
        cause = 'damping="auto" keeps its state in Python, so every replay would use the state of this step'
    elif reads_scale:
        cause = "grad_scale is a callable, so every replay would use the scale of this step"
    elif waits:
        cause = "the Hessian, a process group and damping=0 each make the host wait for the device"
    else:
        return
    raise RuntimeError(
        f"this Newton step cannot be captured in a CUDA graph: {cause}. Capture the model alone, as "
        "torch.cuda.make_graphed_callables(model, ...) does, and call NewtonLoss or InjectFisher outside it."
    )
