"""Train an autoencoder whose encoder and decoder are one filter, and see what the filter learns.

The images are grids of one hidden motif at random strengths, under noise. To rebuild them from one
number for each cell of the grid, the filter has to become that motif.
"""

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

MOTIF = np.array([[c == "#" for c in row] for row in (".##.", "#..#", "####", "#..#")], np.float32)


def noisy_images(count: int, random: np.random.Generator) -> np.ndarray:
    clean = np.kron(random.random((count, 1, 6, 6)), MOTIF)
    return (clean + random.normal(0, 0.1, clean.shape)).astype(np.float32)


def main() -> None:
    ml.seed(0)
    random = np.random.default_rng(0)
    encoder = L.SharedConv2d(1, 1, kernel_size=4, stride=4)
    decoder = L.SharedDeconv2d(1, 1, kernel_size=4, stride=4, weight=encoder.weight)
    model = ml.Sequential({"encoder": encoder, "decoder": decoder})

    optimizer = ml.training.Adam(lr=0.03)
    for step in range(201):
        images = noisy_images(16, random)
        with ml.Tape(training=True) as tape:
            loss = ops.mse_loss(model(images), images)
        optimizer.step(tape.gradients(loss, model.parameters()))
        if step % 50 == 0:
            print(f"step {step:3}: mean squared error {loss.numpy():.4f}")

    loaded = ml.from_json(model.to_json())
    print("still tied after saving:", loaded["encoder.weight"] is loaded["decoder.weight"])
    learned = abs(loaded["encoder.weight"].numpy()[0])
    print(
        "the filter:",
        *("".join(".#"[int(v > learned.mean())] for v in row) for row in learned),
        sep="\n",
    )
    cosine = np.vdot(learned, MOTIF) / (np.linalg.norm(learned) * np.linalg.norm(MOTIF))
    print(f"cosine with the motif: {cosine:.3f}")


if __name__ == "__main__":
    main()
