"""Change a setting and a weight in a model file as you would in an editor, and seal the edit.

python examples/edit_by_hand.py
"""

import subprocess
import sys
from pathlib import Path

import mindlayers as ml
from mindlayers import layers as L


def main() -> None:
    path = Path("edited.json")
    linear = L.Linear(2, 1, weight=ml.Parameter([[2.0, 3.0]]), bias=ml.Parameter([-10.0]))
    model = ml.Sequential([linear, L.LeakyReLU(0.25)])
    model.save(path, weights="numbers")
    text = path.read_text("utf-8")
    print(text)
    print("Before:", model.predict([[1.0, 2.0]]).item())

    path.write_text(text.replace("0.25", "0.5").replace("[-10.0]", "[-20.0]"), "utf-8")
    try:
        ml.load(path)
    except ml.IntegrityError as error:  # the checksums cannot tell an edit from damage
        print("Refused:", error, flush=True)

    subprocess.run([sys.executable, "-m", "mindlayers", "seal", path], check=True)
    print("After:", ml.load(path).predict([[1.0, 2.0]]).item())


if __name__ == "__main__":
    main()
