"""`mindlayers generate`: prints a model's answer as it is made."""

import argparse
import re
import sys

from mindlayers._cli._output import shown
from mindlayers._errors import InputError
from mindlayers._generation.generate import generate
from mindlayers._generation.network import Network
from mindlayers._layer.files import load

EXAMPLE = 'mindlayers generate model.json "Why is the sky blue?" --chat --max-new-tokens 100'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file with a tokeniser")
    add(
        "prompt",
        metavar="PROMPT",
        help="a text, the path of a sound or a picture, or - for standard input",
    )
    add("--chat", action="store_true", help="send the prompt as a message, in the model's template")
    add(
        "--system",
        metavar="TEXT",
        help="a system message to send before the prompt; implies --chat",
    )
    add("--max-new-tokens", type=int, metavar="N", help="stop after this many tokens")
    add(
        "--temperature",
        type=float,
        default=0.0,
        help="how random the text is; 0, the default, always takes the likeliest token",
    )
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="draw from the likeliest tokens whose probabilities add up to P",
    )
    add("--seed", type=int, help="a number that makes the random draws repeatable")


def run(arguments: argparse.Namespace) -> int:
    model, prompt = load(arguments.model), arguments.prompt
    if Network(model).tokenizer is None:
        raise InputError(
            f"{arguments.model}: the model has no Tokenizer, so it cannot read or write text; in "
            "Python, ml.generate also takes token ids"
        )
    if prompt == "-":
        try:
            prompt = re.sub(r"\r\n?", "\n", sys.stdin.read()).removesuffix("\n")
            prompt = prompt.removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise InputError(f"standard input: expected text in {sys.stdin.encoding}") from None
    if arguments.chat or arguments.system is not None:
        said = {"system": arguments.system, "user": prompt}
        prompt = [
            {"role": role, "content": text} for role, text in said.items() if text is not None
        ]
    options = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed")}
    for piece in generate(model, prompt, arguments.max_new_tokens, stream=True, **options):
        print("".join(c if c in "\n\t" else shown(c) for c in piece), end="", flush=True)
    print()
    return 0
