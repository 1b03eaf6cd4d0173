"""Classify Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with two convolutions, then export to C.

sudo apt install dataset-fashion-mnist
python examples/fashion_mnist.py
"""

import argparse
import gzip
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import minitensor as mt

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 64
CLASSIFY = """
#include <stdio.h>
#include "fashion.h"

/* Reads images from stdin, and writes a byte for each: its label. */
int main(void) {
  unsigned char image[FASHION_INPUT_SIZE];
  float logits[FASHION_OUTPUT_SIZE];
  while (fread(image, sizeof image, 1, stdin) == 1) {
    if (fashion_predict(image, logits) != 0) return 1;
    int best = 0;
    for (int label = 1; label < FASHION_OUTPUT_SIZE; ++label)
      if (logits[label] > logits[best]) best = label;
    putchar(best);
  }
  return 0;
}
"""


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The "train" or "t10k" images, as uint8 (count, 1, 28, 28), and their labels (count,)."""
    try:
        pixels = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    except (OSError, EOFError) as error:
        sys.exit(
            f"cannot read Fashion-MNIST from {folder}: {error}\n"
            "On Debian or Ubuntu, run: sudo apt install dataset-fashion-mnist\n"
            "Elsewhere, download its four .gz files from github.com/zalandoresearch/fashion-mnist, "
            "and name their folder with --data"
        )
    # Each file starts with a header that gives its shape.
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return images, np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def network() -> mt.Sequential:
    """From uint8 images to ten logits."""
    return mt.Sequential(
        mt.Conv2d(1, 32, 3, padding=1, activation="relu", input_scale=1 / 255),
        mt.MaxPool2d(2),  # (batch, 32, 14, 14)
        mt.BatchNorm2d(32),
        mt.Conv2d(32, 64, 3, padding=1, activation="relu"),
        mt.MaxPool2d(2),  # (batch, 64, 7, 7)
        mt.BatchNorm2d(64),
        mt.Flatten(),
        mt.Dropout(0.3),
        mt.Linear(64 * 7 * 7, 128, "relu"),
        mt.Dropout(0.3),
        mt.Linear(128, 10),
    )


def train(net: mt.Layer, images: mt.Tensor, labels: mt.Tensor, epochs: int) -> None:
    steps_per_epoch = len(images) // BATCH
    loss = mt.CrossEntropyLoss()
    optimizer = mt.optim.AdamW(net.parameters(), lr=2e-3, weight_decay=0.05)
    schedule = mt.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps_per_epoch)

    @mt.capture
    def step(rows: mt.Tensor) -> mt.Tensor:
        value = loss(net(images[rows]), labels[rows])
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()
        schedule.step()
        return value

    began = time.perf_counter()
    for epoch in range(1, epochs + 1):
        batches = mt.permutation(len(images))[: steps_per_epoch * BATCH].reshape(-1, BATCH)
        mean_loss = mt.stack([step(rows) for rows in batches]).mean()
        print(f"epoch {epoch:2d}   loss {mean_loss:.3f}   {time.perf_counter() - began:5.1f} s", flush=True)


def labels_from(net: mt.Layer, images: np.ndarray) -> np.ndarray:
    """`predict` turns dropout off, and uses batch normalisation's running statistics."""
    classify = mt.capture(lambda batch: net.predict(batch).argmax(axis=1))
    return np.concatenate([classify(images[at : at + 100]).numpy() for at in range(0, len(images), 100)])


def labels_from_c(header: Path, images: np.ndarray) -> np.ndarray:
    """Compile the header into a program, and pipe the images through it."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "classify")
        compile_ = ["cc", "-O2", "-I", header.parent, "-x", "c", "-", "-o", program]
        subprocess.run(compile_, input=CLASSIFY.encode(), check=True)
        done = subprocess.run([program], input=images.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(done.stdout, np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=FOLDER, help="the folder of the four .gz files")
    parser.add_argument("--out", type=Path, default=Path("runs/fashion"), help="the folder for fashion.h")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    train_images, train_labels = read(args.data, "train")
    test_images, test_labels = read(args.data, "t10k")
    args.out.mkdir(parents=True, exist_ok=True)

    mt.seed(args.seed)
    net = network()
    train(net, mt.Tensor(train_images), mt.Tensor(train_labels), args.epochs)
    predicted = labels_from(net, test_images)
    print(f"test accuracy: {(predicted == test_labels).mean():.2%}")

    header = args.out / "fashion.h"
    mt.export(net, test_images[:1], header)
    print(f"wrote {header}")
    if shutil.which("cc"):
        agreed = (labels_from_c(header, test_images) == predicted).sum()
        print(f"in C, it gives the same label for {agreed:,} of {len(predicted):,} images")
    else:
        print("there is no C compiler here (cc) to try it with")


if __name__ == "__main__":
    main()
