"""Turns a conversation into a prompt, with a model's own template.

A template is a program that comes from a file. Jinja's sandbox keeps it from Python's objects, and
a process of its own bounds its time and memory.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mindlayers._errors import FormatError, InputError, printable
from mindlayers._generation.settings import Settings
from mindlayers.layers._tokenizer_library import MissingLibraryError

_MOST_SECONDS = 20


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and bool(value)
    return is_list and all(isinstance(message, Mapping) for message in value)


def rendered(conversations: Sequence[Any], settings: Settings) -> list[str]:
    """The text of each conversation, up to where the assistant's answer begins."""
    if settings.chat_template is None:
        raise InputError("expected a text as the prompt, as this model has no chat template")
    if find_spec("jinja2") is None:
        raise MissingLibraryError(
            "a chat template needs Jinja: install the 'text' extra, or run pip install jinja2"
        )
    for message in (message for messages in conversations for message in messages):
        if "role" not in message or not {"content", "tool_calls"} & set(message):
            raise InputError(
                f"expected a 'role' and a 'content' in a message, found {message!r:.60}"
            )
    job = {
        "path": [folder for folder in sys.path if folder],
        "template": settings.chat_template,
        "names": settings.special_tokens,
        "conversations": [list(map(dict, messages)) for messages in conversations],
    }
    command = [sys.executable, "-I", str(Path(__file__).with_name("chat_process.py"))]
    try:
        text = json.dumps(job).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"expected messages that hold only JSON values: {error}") from None
    try:
        done = subprocess.run(command, input=text, capture_output=True, timeout=_MOST_SECONDS)
        answer = json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        answer = {"failure": f"it did not finish within {_MOST_SECONDS} seconds"}
    except ValueError:
        answer = {"failure": "it took too much time or memory"}
    if "refusal" in answer:
        raise InputError(
            f"the chat template refuses these messages: {printable(answer['refusal'])}"
        )
    if "failure" in answer:
        raise FormatError(f"the model's chat template failed: {printable(answer['failure'])}")
    return list(answer["texts"])
