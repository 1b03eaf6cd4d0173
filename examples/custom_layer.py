"""Write a layer of your own, check its backward pass, and train with it.

python examples/custom_layer.py
"""

import minitensor as mt
from minitensor.optim import Adam


class Swish(mt.Layer):
    """y = x · σ(βx), with a β to learn for each feature (Ramachandran, Zoph and Le, 2017)."""

    def __init__(self, features: int) -> None:
        self.beta = mt.Parameter(mt.ones(features))

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        # Keep whatever the backward pass needs in attributes.
        self.x = x  # (..., features)
        self.gate = 1 / (1 + mt.exp(-self.beta * x))
        return x * self.gate

    def compute_gradient(self, dy: mt.Tensor) -> mt.Tensor:
        d_argument = dy * self.x * self.gate * (1 - self.gate)  # of βx, since σ' = σ(1 − σ)
        rows = (d_argument * self.x).reshape(-1, self.beta.size)  # (batch, features), whatever x's shape
        self.beta.grad += rows.sum(axis=0)  # every row uses the same β
        return dy * self.gate + d_argument * self.beta  # x reaches y directly, and through the gate


class ForgetfulSwish(Swish):
    """A typical slip: one of the two paths from x to y is left out."""

    def compute_gradient(self, dy: mt.Tensor) -> mt.Tensor:
        super().compute_gradient(dy)
        return dy * self.gate


mt.seed(0)
mt.gradcheck(Swish(4), mt.randn(5, 4))
print("Swish agrees with finite differences")
try:
    mt.gradcheck(ForgetfulSwish(4), mt.randn(5, 4))
except AssertionError as error:
    print(f"ForgetfulSwish does not: {error}")

# It now works like any other layer: in a Sequential, under capture, and with predict().
net = mt.Sequential(mt.Linear(1, 32), Swish(32), mt.Linear(32, 1))
loss = mt.MSELoss()
optimizer = Adam(net.parameters(), lr=3e-3)


@mt.capture
def step() -> mt.Tensor:
    x = 6 * mt.rand(64, 1) - 3
    value = loss(net(x), mt.sin(x))
    net.compute_gradient(loss.compute_gradient())
    optimizer.step()
    return value


print(f"loss on sin(x) after 2,000 steps: {step.repeat(2000).item():.5f}")
print(f"sin(1) is about {net.predict(mt.Tensor([[1.0]])).item():.2f}")
