"""A recurrent network learns the adding problem (Hochreiter and Schmidhuber, 1997).

Each step of a sequence holds a random number and a mark. Two steps are marked, and at the end the network
must give the sum of their numbers. So it has to remember one of them for at least half of the sequence.

python examples/adding_problem.py [--cell LSTM]
"""

import argparse

import minitensor as mt

LENGTH = 40
BATCH_SIZE = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cell", choices=["GRU", "LSTM"], default="GRU")
cell = getattr(mt, parser.parse_args().cell)


def make_batch(size: int) -> tuple[mt.Tensor, mt.Tensor]:
    """Sequences (LENGTH, size, 2), and their sums (size, 1)."""
    numbers = mt.rand(LENGTH, size)
    step = mt.arange(LENGTH)[:, None]
    first = mt.randint(0, LENGTH // 2, size)
    second = mt.randint(LENGTH // 2, LENGTH, size)
    marks = ((step == first) | (step == second)).astype("float32")
    return mt.stack([numbers, marks], axis=-1), (numbers * marks).sum(axis=0)[:, None]


mt.seed(0)
net = mt.Sequential(cell(2, 32, returns="last"), mt.Linear(32, 1))  # the head sees only the last step
loss = mt.MSELoss()
optimizer = mt.optim.Adam(net.parameters(), lr=1e-2)


@mt.capture
def train_step() -> mt.Tensor:
    x, y = make_batch(BATCH_SIZE)
    value = loss(net(x), y)
    net.compute_gradient(loss.compute_gradient())  # through the head, and then back through time
    mt.optim.clip_grad_norm(net.parameters(), 1.0)
    optimizer.step()
    return value


for updates in range(500, 2001, 500):
    print(f"{updates:5,} updates: loss {train_step.repeat(500).item():.4f}")

x, y = make_batch(1000)
print(f"squared error of always answering 1: {((1 - y) ** 2).mean():.4f}")
print(f"squared error on new sequences: {((net.predict(x) - y) ** 2).mean():.4f}")
