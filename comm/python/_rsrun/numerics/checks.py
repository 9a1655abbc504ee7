"""Puts the checks where torch computes gradients, sums them between ranks, and applies them."""

from __future__ import annotations

import atexit
import functools
import sys
import weakref
from types import FrameType
from typing import Any, Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from _rsrun.numerics.gradients import Gradients
from _rsrun.numerics.results import Results, is_being_recorded, is_checkable, local
from _rsrun.numerics.variables import Variables
from _rsrun.numerics.weights import Weights, replicated_modules

# A program that steps inside its backward pass has an optimizer for each parameter.
MAX_OPTIMIZERS_COMPARED = 8
# The functions of torch.distributed that sum, with the position and the name of their input.
SUMS = {"all_reduce": (0, "tensor"), "reduce_scatter_tensor": (1, "input"), "reduce_scatter_single": (1, "input")}


def is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and torch._dynamo.is_compiling()


class Checks:
    def __init__(self, send: Callable[[dict[str, object]], None]) -> None:
        self.send, self.results = send, Results()
        self.gradients = Gradients(self.results, send)
        self.variables = Variables(self.results, send)
        self.steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.weights: weakref.WeakKeyDictionary[Any, Weights] = weakref.WeakKeyDictionary()
        self.optimizers = self.sums = 0
        self.has_optimizer = self.has_failed = False

    def attempt(self, check: Callable[..., None], *arguments: object) -> None:
        """A check that fails must not take the program with it."""
        try:
            if self.has_failed or is_being_recorded():
                return
            if torch.is_grad_enabled():
                with torch.no_grad():
                    check(*arguments)
            else:
                check(*arguments)
        except Exception as error:
            self.has_failed = True
            print(f"rsrun: --check-numerics ends here, after {type(error).__name__}: {error}", file=sys.stderr)

    def watch(self, parameters: list[torch.Tensor]) -> None:
        """Vectors are left out, since they would double the cost and seldom go wrong alone."""
        self.has_optimizer = True
        for parameter in parameters:
            if parameter.requires_grad and parameter.dim() > 1:
                description = f"that of a parameter of shape {list(parameter.shape)}"
                hook = functools.partial(self.on_gradient, weakref.ref(parameter), description)
                parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def on_gradient(
        self, parameter: weakref.ref[torch.Tensor], description: str, gradient: torch.Tensor | None
    ) -> None:
        if gradient is not None and not is_compiling():
            self.attempt(self.note_gradient, parameter(), description, local(gradient))

    def note_gradient(self, parameter: torch.Tensor, description: str, gradient: torch.Tensor) -> None:
        if is_checkable(gradient):
            self.gradients.add_gradient(parameter, description, gradient.sum(dtype=torch.float32))

    def note_sum(self, name: str, tensor: torch.Tensor, caller: FrameType, is_of_all_ranks: bool) -> None:
        if is_of_all_ranks and not self.has_optimizer:
            self.variables.check_sum(tensor, lambda: caller.f_locals)
        if is_checkable(tensor) and tensor.numel() > 1:
            self.sums += 1
            description = f"the input of {name} at {caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}"
            # The maximum has any NaN, but not the -inf of a mask.
            largest = tensor.amax().float().clamp(min=0)
            if self.has_optimizer:
                self.gradients.add_source(description, largest)
            else:
                self.gradients.check_sum(self.sums, description, largest)

    def after_step(self, optimizer: Any) -> None:
        if optimizer not in self.steps and self.optimizers < MAX_OPTIMIZERS_COMPARED:
            self.weights[optimizer] = Weights(self.optimizers, self.results, self.send)
            self.optimizers += 1
        step = self.steps[optimizer] = self.steps.get(optimizer, 0) + 1
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.gradients.check_step(step, parameters, getattr(optimizer, "found_inf", None))
        if optimizer in self.weights:
            self.weights[optimizer].check_step(step, parameters)


def install(send: Callable[[dict[str, object]], None]) -> None:
    checks = Checks(send)

    def after_step(optimizer: Any, *_: object) -> None:
        if not is_compiling():
            checks.attempt(checks.after_step, optimizer)

    def after_adding(optimizer: Any) -> None:
        checks.attempt(checks.watch, optimizer.param_groups[-1]["params"])

    register_optimizer_step_post_hook(after_step)
    follow(torch.optim.Optimizer, "add_param_group", after_adding)
    follow(torch.nn.parallel.DistributedDataParallel, "__init__", replicated_modules.add)
    for name in filter(lambda name: hasattr(torch.distributed, name), SUMS):
        setattr(torch.distributed, name, with_check(name, checks))
    atexit.register(checks.attempt, checks.results.use_finished)


def follow(owner: type, name: str, action: Callable[[Any], None]) -> None:
    """Has each call of the method followed by the action."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *arguments: object, **keywords: object) -> None:
        method(self, *arguments, **keywords)
        action(self)

    setattr(owner, name, followed)


def with_check(name: str, checks: Checks) -> Callable[..., object]:
    function = getattr(torch.distributed, name)
    position, keyword = SUMS[name]

    @functools.wraps(function)
    def checked(*arguments: object, **keywords: object) -> object:
        if not is_compiling():
            tensor = arguments[position] if len(arguments) > position else keywords.get(keyword)
            group = arguments[position + 2] if len(arguments) > position + 2 else keywords.get("group")
            checks.attempt(checks.note_sum, name, tensor, sys._getframe(1), group is None)
        return function(*arguments, **keywords)

    return checked
