"""Train the shipped digits model: `python models/recipes/digits.py models/digits.json`."""

import argparse

from mindlayers.models import _digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the model file to write")
    output = parser.parse_args().output
    (images, labels), (held_out, answers) = _digits.data()
    model = _digits.train(images, labels)
    accuracy = float((model.predict(held_out).argmax(axis=1) == answers).mean())
    model.metadata.update(
        accuracy=round(accuracy, 4),
        measured_on=f"the {len(answers)} images held out of training, which are every fifth",
        recipe="models/recipes/digits.py",
    )
    model.save(output, examples=(held_out[:4],))
    print(f"held-out accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
