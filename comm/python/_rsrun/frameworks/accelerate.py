"""Tells the agent that the program uses Accelerate, whose launcher would have read a file. Many only import it."""

from __future__ import annotations

import functools
from typing import Any

from _rsrun.frameworks import tell_agent


def after_import(state: Any) -> None:
    original = state.PartialState.__init__

    @functools.wraps(original)
    def announced(*arguments: object, **keywords: object) -> None:
        state.PartialState.__init__ = original
        tell_agent({"Uses": "Accelerate"})
        original(*arguments, **keywords)

    state.PartialState.__init__ = announced
