"""Runs each use of torch.distributed on the "rsrun" backend and on gloo, and compares the results."""

import torch
import torch._dynamo  # DDP and the optimizers import it, which each rank would otherwise repeat.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forked_ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

RANKS = 3
Op = dist.ReduceOp
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
USES = []


def use(function):
    USES.append(function)
    return function


def numbers(*shape, dtype=torch.float32):
    """Small whole numbers, which no order of reduction rounds."""
    return torch.randint(1, 5, shape).to(dtype)


@use
def reductions(rank, group):
    for dtype in [*INTEGERS, *FLOATS, torch.bool]:
        bitwise = [] if dtype in FLOATS else [Op.BAND, Op.BOR, Op.BXOR]
        for operator in [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, *bitwise]:
            dist.all_reduce(tensor := (numbers(37) - 1).to(dtype), operator, group)
            yield tensor.view(torch.uint8) != 0 if dtype is torch.bool else tensor
    dist.all_reduce(tensor := torch.complex(numbers(5), numbers(5)), group=group)
    yield tensor
    dist.reduce(tensor := numbers(300_001), 1, group=group)
    yield tensor if rank == 1 else None
    dist.reduce_scatter_tensor(tensor := torch.empty(7), numbers(RANKS * 7), Op.MAX, group)
    yield tensor
    dist.reduce_scatter(tensor := torch.empty(2, 4), list(numbers(RANKS, 2, 4)), group=group)
    yield tensor
    dist.all_reduce_coalesced(tensors := [numbers(3), numbers(2, 2)], group=group)
    yield tensors
    dist.all_reduce(
        tensor := torch.sparse_coo_tensor([[rank, 5][: rank + 1]], numbers(min(rank + 1, 2), 2), (7, 2)), group=group
    )
    yield tensor.to_dense()


@use
def movements(rank, group):
    dist.broadcast(tensor := numbers(100_003, dtype=torch.int64), 2, group)
    yield tensor
    dist.all_gather(tensors := list(torch.empty(RANKS, 2, 3)), numbers(2, 3), group)
    yield tensors
    dist.all_gather_into_tensor(tensor := torch.empty(RANKS * 100_000), numbers(100_000), group)
    yield tensor
    dist.gather(numbers(4), tensors := list(torch.empty(RANKS, 4)) if rank == 1 else None, 1, group)
    yield tensors
    dist.scatter(tensor := torch.empty(4), list(numbers(RANKS, 4)) if rank == 2 else None, 2, group)
    yield tensor
    dist.all_to_all_single(tensor := torch.empty(RANKS * 2, 3), numbers(RANKS * 2, 3), group=group)
    yield tensor
    sizes = [[(2 * source + target) % 4 for target in range(RANKS)] for source in range(RANKS)]
    sent, received = sizes[rank], [row[rank] for row in sizes]
    dist.all_to_all_single(tensor := torch.empty(sum(received), 2), numbers(sum(sent), 2), received, sent, group)
    yield tensor


@use
def expanded_tensors(rank, group):
    def expanded():
        # gloo reads and writes as many elements as the tensor counts, so the memory must be there.
        return numbers(6)[:2].expand(3, 2)

    dist.all_reduce(tensor := expanded(), group=group)
    yield tensor
    dist.broadcast(tensor := expanded(), 1, group)
    yield tensor
    dist.all_gather(tensors := list(torch.empty(RANKS, 3, 2)), expanded(), group)
    yield tensors
    dist.scatter(tensor := expanded(), list(numbers(RANKS, 3, 2)) if rank == 2 else None, 2, group)
    yield tensor


@use
def objects(rank, group):
    dist.all_gather_object(everyone := [None] * RANKS, "x" * rank, group)
    dist.broadcast_object_list(first := [rank, {"a": rank}], 1, group)
    dist.gather_object(rank, at_root := [None] * RANKS if rank == 0 else None, 0, group)
    dist.scatter_object_list(own := [None], ["a", "bb", "ccc"], 2, group)
    passed = [rank]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(passed, 1 - rank, group)
    yield list(repr([everyone, first, at_root, own, passed]).encode())


@use
def messages(rank, group):
    following, previous = (rank + 1) % RANKS, (rank - 1) % RANKS
    sent, received = numbers(2, 200_000), torch.empty(2, 200_000)
    works = [dist.isend(sent[tag], following, group, tag) for tag in (0, 1)]
    for tag in 1, 0:
        dist.recv(received[tag], previous, group, tag)
    assert all(work.wait() for work in works)
    yield received
    batch = [
        dist.P2POp(dist.irecv, tensor := torch.empty(5), following, group),
        dist.P2POp(dist.isend, numbers(5), previous, group),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    yield tensor.clone()
    if rank == 0:
        yield sorted((dist.recv(tensor, group=group, tag=7), tensor.tolist()) for _ in range(RANKS - 1))
    else:
        dist.send(numbers(5), 0, group, tag=7)


@use
def asynchronous_calls(rank, group):
    tensors = [numbers(size) for size in (1, 300_000, 5)]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
    dist.broadcast(tensor := numbers(3), 0, group)
    yield works[2].get_future().then(lambda future: future.value()[0] * 2).wait()
    assert all(work.wait() and work.is_completed() for work in works)
    yield [tensor, *tensors]


@use
def functional_collectives(rank, group):
    yield functional.all_reduce(numbers(5), "sum", group) + 1
    yield functional.all_gather_tensor(numbers(2, 2), 0, group) + 1
    yield functional.reduce_scatter_tensor(numbers(RANKS, 2), "sum", 0, group) + 1
    yield functional.all_to_all_single(numbers(RANKS, 2), None, None, group) + 1
    yield functional.broadcast(numbers(2), 1, group) + 1
    dist.all_reduce(tensor := functional.all_reduce(numbers(5), "max", group), group=group)
    yield tensor + 1


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 20))


def trained(model, rank, batch=lambda: torch.randn(4, 8)):
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()
    return model(batch()).detach()


@use
def data_parallel_training(rank, group):
    def replicated(module, **options):
        return nn.parallel.DistributedDataParallel(module, process_group=group, **options)

    yield trained(replicated(network(), bucket_cap_mb=0.001, find_unused_parameters=True), rank)
    yield trained(replicated(nn.Embedding(9, 3, sparse=True)), rank, lambda: torch.randint(9, (4,)))
    # Its callbacks make calls and wait for them.
    model = replicated(network())
    model.register_comm_hook(powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    yield trained(model, rank)


@use
def sharded_training(rank, group):
    model, mesh = network(), DeviceMesh.from_group(group, "cpu")
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    yield trained(model, rank)
    yield model[0].weight.full_tensor().detach()
    yield trained(FullyShardedDataParallel(network(), group, device_id=torch.device("cpu")), rank)


def what_gloo_lacks(rank):
    """Against results worked out here."""
    grid = torch.arange(12.0).view(3, 4)
    own = (grid + rank).requires_grad_()
    dist.all_reduce(own.detach()[:, 1], async_op=True).wait()
    assert own[:, 1].equal(grid[:, 1] * RANKS + 3) and own[:, 2].equal(grid[:, 2] + rank)
    dist.all_gather_into_tensor(whole := torch.empty(4, RANKS).T, (grid.T + rank)[:, 0])
    assert whole.equal(torch.stack([grid[0] + other for other in range(RANKS)]))
    work = dist.isend(grid.T, (rank + 1) % RANKS)
    dist.recv(received := torch.empty(3, 4).T, (rank - 1) % RANKS)
    assert work.wait() and received.T.equal(grid)
    dist.all_to_all(
        parts := [torch.empty(other + 1) for other in range(RANKS)], [grid[to, : rank + 1] for to in range(RANKS)]
    )
    assert all(part.equal(grid[rank, : other + 1]) for other, part in enumerate(parts))
    dist.all_reduce(tensor := torch.ones(3), dist._make_nccl_premul_sum(rank + 0.5))
    assert tensor.tolist() == [4.5] * 3
    dist.all_reduce(tensor := torch.tensor([rank * 2.0]).to(torch.float8_e4m3fn), Op.AVG)
    assert tensor.float().item() == 2
    for dtype in *FLOATS, torch.float8_e4m3fn, torch.float8_e5m2:
        for operator in Op.MAX, Op.MIN:
            # Each rank has some of the NaNs, in whole blocks and in the rest. One element in four has none.
            dist.all_reduce(tensor := torch.ones(71).where(torch.arange(71) % 4 != rank, torch.nan).to(dtype), operator)
            assert tensor.float().isnan().equal(torch.arange(71) % 4 != 3), (dtype, operator)
    for operator, last in (Op.SUM, torch.inf), (Op.MAX, 57344):
        dist.all_reduce(tensor := torch.tensor([torch.inf, -torch.inf, 57344]).to(torch.float8_e5m2), operator)
        assert tensor.float().tolist() == [torch.inf, -torch.inf, last]


def compare(rank):
    # DeviceMesh takes a group of all ranks for the default one, so that is the one which is ours.
    gloo = dist.new_group(backend="gloo")
    for function in USES:
        results = []
        for group in dist.group.WORLD, gloo:
            torch.manual_seed(rank)
            results.append(list(function(rank, group)))
        exact = {} if "training" in function.__name__ else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(*results, **exact, msg=lambda text: f"{function.__name__}: {text}")  # noqa: B023
    what_gloo_lacks(rank)
    pair = dist.new_group([2, 0])
    if rank != 1:
        dist.all_reduce(tensor := torch.tensor(rank + 1), group=pair)
        assert tensor == 4
    dist.barrier()
    dist.destroy_process_group()


assert on_ranks(RANKS, compare) == [0] * RANKS
print("compared", len(USES))
