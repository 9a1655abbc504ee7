"""Makes rsrun's CPU backend known to torch."""

from types import ModuleType


def register_backend(torch: ModuleType) -> None:
    def create(*arguments: object) -> object:
        from _rsrun import backend

        return backend.Group(*arguments)  # type: ignore[arg-type]

    distributed = getattr(torch, "distributed", None)
    if distributed and distributed.is_available():
        distributed.Backend.register_backend("rsrun", create, devices=["cpu"])
