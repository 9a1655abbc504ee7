"""Fits a small network with Lightning. Any number of ranks that divides 16 ends with the same weights.

Lightning takes a rank's device by its local rank, and wants devices * num_nodes to be the world's size. A rank that
sees only one GPU, as device 0, therefore counts as a node:

    rsrun --share-gpus --nproc-per-node 2 lightning_fit.py weights --devices 1 --num-nodes 2
"""

import argparse

import lightning
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SAMPLES = 16


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        self.data = TensorDataset(torch.randn(SAMPLES, 8), torch.randn(SAMPLES, 1))

    def train_dataloader(self):
        # One step for each epoch, so that the way in which the samples are dealt makes no difference.
        return DataLoader(self.data, batch_size=SAMPLES // self.trainer.world_size)

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


parser = argparse.ArgumentParser()
parser.add_argument("weights")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--num-nodes", type=int, default=1)
parser.add_argument("--slurm", action="store_true", help="use the plug-in that requeues the job on SIGUSR1")
options = parser.parse_args()

lightning.seed_everything(0)
model = Regression()
trainer = lightning.Trainer(
    devices=options.devices,
    num_nodes=options.num_nodes,
    plugins=[SLURMEnvironment()] if options.slurm else None,
    max_epochs=4,
    default_root_dir=f"{options.weights}.run",
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model)
if trainer.is_global_zero:
    torch.save(nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), options.weights)
    print(f"ranks: {trainer.world_size}, device: {trainer.strategy.root_device}")
