"""Trains a model to add up its inputs, and sends its weights to serve.py. configs/roles.yaml starts both."""

import io
import os
from http.client import HTTPConnection

import torch
import torch.distributed as dist


def send(model: torch.nn.Module, step: int) -> None:
    weights = io.BytesIO()
    torch.save(model.state_dict(), weights)
    server = HTTPConnection(os.environ["RSRUN_ROLE_SERVER_ADDR"], int(os.environ["PORT"]))
    server.request("PUT", f"/{step}", weights.getvalue())
    assert server.getresponse().status == 204


def main() -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 101):
        batch = torch.randn(32, 4)
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if step % 50 == 0 and dist.get_rank() == 0:
            send(model.module, step)


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
