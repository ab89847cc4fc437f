"""The classifier from PyTorch's own layers. Run as a module, it writes the golden file."""

import numpy as np
import torch
from torch import nn

from tests.support import tables
from tests.support.parity import OPTIMIZER
from tests.support.project import ROOT


def encode(rows, columns, train_rows):
    """As docs/tables.md says, with `scaling: log`."""
    parts = []
    for column in columns:
        cells = np.array([row[column] for row in rows])
        if cells.dtype.kind == "U":
            parts.append(cells[:, None] == np.unique(cells[:train_rows]))
            continue
        cells = np.sign(cells) * np.log1p(np.abs(cells))
        scaled = (cells - cells[:train_rows].mean()) / (cells[:train_rows].std() or np.inf)
        parts.append(scaled.clip(-10, 10)[:, None])
    return np.hstack(parts).astype(np.float32)


class Network(nn.Module):
    def __init__(
        self, features, classes, layers=1, width=64, hidden=64, kernel=9, pool=5, dropout=0
    ):
        super().__init__()
        padding = (-features % pool + 1) // 2
        self.convolution = nn.Conv1d(1, width, kernel, padding=kernel // 2)
        self.pool = nn.MaxPool1d(pool, padding=padding)
        self.norm = nn.BatchNorm1d(width)
        lstm_dropout = dropout if layers > 1 else 0
        self.lstm = nn.LSTM(
            width, hidden, layers, batch_first=True, dropout=lstm_dropout, bidirectional=True
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear((features + 2 * padding) // pool * 2 * hidden, classes)

    def forward(self, rows):
        x = self.norm(self.pool(self.convolution(rows[:, None]).relu()))
        return self.head(self.dropout(self.lstm(x.transpose(1, 2))[0]).flatten(1))

    def weight_mapping(self):
        """For each of our tensors, those of this model that make it up, one after another."""
        found = {"norm.gain": [self.norm.weight], "norm.bias": [self.norm.bias]}
        found |= {"norm.mean": [self.norm.running_mean], "norm.variance": [self.norm.running_var]}
        for name in ("convolution.weight", "convolution.bias", "head.weight", "head.bias"):
            found[name] = [self.get_parameter(name)]
        parts = {
            "input.weight": "weight_ih",
            "input.bias": "bias_ih",
            "recurrent.weight": "weight_hh",
        }
        for layer in range(self.lstm.num_layers):
            for name, torch_name in parts.items():
                directions = [
                    getattr(self.lstm, f"{torch_name}_l{layer}{suffix}")
                    for suffix in ("", "_reverse")
                ]
                found[f"layer.{layer}.lstm.{name}"] = directions
        return found


def adamw(network, **settings):
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    matrices, others = [w for w in trained if w.ndim > 1], [w for w in trained if w.ndim == 1]
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": others, "weight_decay": 0}], **settings
    )


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def start(features):
    sizes = {key: value for key, value in tables.MODEL.items() if key != "arch"}
    network = Network(features, 3, **sizes)
    for name, weight in network.lstm.named_parameters():
        if "bias_hh" in name:  # a second bias, which only adds to the first
            weight.requires_grad_(False).zero_()
    named = network.weight_mapping()
    for name, weight in tables.initial_weights({n: joined(named[n]).shape for n in named}).items():
        for tensor, part in zip(named[name], np.split(weight, len(named[name])), strict=True):
            tensor.data.copy_(torch.tensor(part).view_as(tensor))
    return network, named


def train_and_score():
    """What tables.train_and_score does, in PyTorch."""
    from sklearn import metrics

    rows, validation = tables.make_rows(), slice(tables.TRAIN_ROWS, None)
    columns = [
        tables.HEADER.index(name) for name in ("bytes", "delay", "protocol", "rate", "x2", "x10")
    ]
    x = torch.tensor(encode(rows, columns, tables.TRAIN_ROWS))
    classes, y = np.unique([row[-1] for row in rows], return_inverse=True)
    y, weights = torch.tensor(y), torch.tensor([tables.CLASS_WEIGHTS.get(c, 1.0) for c in classes])
    (network, named), loss_of = start(x.shape[1]), nn.CrossEntropyLoss(weights)
    optimizer = adamw(network, lr=0.01, eps=1e-5, betas=OPTIMIZER["betas"], weight_decay=0.1)

    found = {"loss": [], "grad_norm": []}
    for step, batch in enumerate(torch.arange(tables.TRAIN_ROWS).split(tables.BATCH)):
        loss = loss_of(network(x[batch]), y[batch])
        loss.backward()
        if step == 0:
            found |= {
                n: joined(t.grad for t in named[n]) for n in named if named[n][0].requires_grad
            }
        found["loss"].append(loss.item())
        found["grad_norm"].append(nn.utils.clip_grad_norm_(network.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits = network.eval()(x)
    truth, chosen = y[validation], logits[validation].argmax(1)
    return found | {
        "validation_loss": [loss_of(logits[validation], truth).item()],
        "norm.mean": joined(named["norm.mean"]),
        "norm.variance": joined(named["norm.variance"]),
        "probabilities": logits.softmax(1).numpy(),
        "confusion": metrics.confusion_matrix(truth, chosen),
        "macro_f1": metrics.f1_score(truth, chosen, average="macro"),
        "accuracy": metrics.accuracy_score(truth, chosen),
    }


if __name__ == "__main__":
    np.savez_compressed(ROOT / "tests/models/golden/cnn-bilstm.npz", **train_and_score())
