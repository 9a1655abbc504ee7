"""Tells the agent that the program has imported DeepSpeed, whose launcher would have read a file."""

from _rsrun.frameworks import tell_agent


def after_import(_: object) -> None:
    tell_agent({"Uses": "DeepSpeed"})
