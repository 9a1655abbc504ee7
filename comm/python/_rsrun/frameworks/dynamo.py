"""Keeps torch.compile from compiling the start-up hook's functions, which it meets after a graph break."""

from __future__ import annotations

from typing import Any

from _rsrun import call_log


def after_import(eval_frame: Any) -> None:
    for code in call_log.own_code:
        eval_frame.skip_code(code)
