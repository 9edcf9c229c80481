"""Run Python with a GPU as mindlayers' device: the emulated card, or a real one.

python -m tests.gpu                           the GPU tests, on the emulated card
python -m tests.gpu -m pytest tests/training  any other tests
python -m tests.gpu script.py                 any script
python -m tests.gpu --sanitize                the kernels' tests, under AddressSanitizer
python -m tests.gpu --real                    the GPU tests, on a real card

`python -m tests.gpu.acceptance` runs all that a real card can show, in parallel.
"""

import argparse
import subprocess
import sys

from tests.gpu.launcher import ROOT, environment


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu",
        usage="%(prog)s [--real | --sanitize] [--backwards] [ARGUMENTS FOR PYTHON]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--real", action="store_true", help="use a real card")
    kind.add_argument("--sanitize", action="store_true", help="check every access to memory")
    parser.add_argument("--backwards", action="store_true", help="run threads in reverse order")
    given = sys.argv[1:]
    split = next((i for i, word in enumerate(given) if not word.startswith(("--", "-h"))), None)
    options = parser.parse_args(given[:split])
    variables = environment(**vars(options))
    if split is not None:
        return subprocess.call([sys.executable, *given[split:]], env=variables)

    # The sanitizer's report would be lost in a captured file descriptor.
    tests = ["--capture=sys", "tests/gpu/card/kernels"] if options.sanitize else ["tests/gpu/card"]
    return subprocess.call([sys.executable, "-m", "pytest", *tests], env=variables, cwd=ROOT)


sys.exit(main())
