"""An adapter for each framework that rsrun has to prepare.

An adapter is a module of this package with `before_import(directory)`, which gets the directory of the framework's
module, and `after_import(module)`. Either may be missing. It is loaded only if the program imports the framework.
"""

# The framework's module, and its adapter.
ADAPTERS = {
    "torch": "pytorch",
    "torch._dynamo.eval_frame": "dynamo",
    "torch.distributed.launcher": "torchrun",
    "cupy_backends.cuda": "cupy",
    "jax.distributed": "jax",
}

# Of the Python processes below a wrapper script, one that imports any of these is the rank.
TRAINING_FRAMEWORKS = {"torch"}
