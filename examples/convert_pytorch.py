"""Convert a PyTorch module into one file that runs where only mindlayers is installed.

    python examples/convert_pytorch.py

It needs the `torch` extra. The commands that it prints do not.
"""

import numpy as np
import torch
from torch import nn

import mindlayers as ml


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.reader = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 3)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states, _ = self.reader(self.embedding(tokens))
        return self.head(states).softmax(-1)


def main() -> None:
    module, example = Tagger().eval(), torch.randint(100, (2, 5))
    model = ml.interop.from_torch(module, (example,))
    # The example travels in the file with its outputs, for `mindlayers verify` to replay.
    model.save("tagger.json", examples=(example,))

    tokens = torch.randint(100, (3, 9))  # the batch and the length have stayed free
    expected = module(tokens).detach().numpy()
    print(f"Largest difference from PyTorch: {abs(model.predict(tokens) - expected).max():.1e}")
    np.save("tokens.npy", tokens.numpy())
    np.save("pytorch-tags.npy", expected)
    print("Now, without PyTorch:")
    print("  mindlayers verify tagger.json")
    print("  mindlayers predict tagger.json tokens.npy -o tags.npy")


if __name__ == "__main__":
    main()
