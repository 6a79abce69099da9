"""Train a small convolutional network with Lightning, plain and then under a budget.

    python examples/lightning_callback.py

It needs `pip install lightning`, and downloads nothing.
"""

import logging

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from elbowroom.integrations.lightning import BudgetCallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1))
        for _ in range(8):
            self.net.extend([nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 16, 3, padding=1)])
        self.net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 10)])

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(callbacks):
    torch.manual_seed(0)
    model = Classifier()
    data = TensorDataset(torch.randn(128, 3, 32, 32), torch.randint(10, (128,)))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, barebones=True)
    trainer.fit(model, DataLoader(data, batch_size=32))
    return model.state_dict().values()


def main():
    logging.disable(logging.INFO)  # Lightning's banners
    plain = train([])

    callback = BudgetCallback(extra="24MB")  # or a limit on the whole process: "20GB"
    ours = train([callback])

    print(callback.report.summary())
    print(f"same weights as without a budget: {all(map(torch.equal, ours, plain))}")


if __name__ == "__main__":
    main()
