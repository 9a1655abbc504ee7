"""An adapter for each framework that rsrun has to prepare.

An adapter is a module of this package with `before_import(directory)`, which gets the directory of the framework's
module, and `after_import(module)`. Either may be missing. It is loaded only if the program imports the framework.
It tells the agent of something through `tell_agent`.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

listeners: list[Callable[[dict[str, object]], None]] = []

# The framework's module, and its adapter.
ADAPTERS = {
    "torch": "pytorch",
    "torch._dynamo.eval_frame": "dynamo",
    "torch.distributed.launcher": "torchrun",
    "cupy_backends.cuda": "cupy",
    "jax": "jax",
    "accelerate.state": "accelerate",
    "deepspeed": "deepspeed",
}

# Of the Python processes below a wrapper script, one that imports any of these is the rank.
TRAINING_FRAMEWORKS = {"torch", "jax"}


def tell_agent(news: dict[str, object]) -> None:
    for listener in listeners:
        listener(news)
