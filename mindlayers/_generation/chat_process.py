"""The program that `chat.py` starts to render a template. It reads and writes one JSON object."""

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

_MOST_BYTES = 1 << 30
_MOST_CPU_SECONDS = 3
_MOST_ADDED_CHARACTERS = 1 << 20


class _Refusal(Exception):
    """The template's own complaint about the messages."""


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes no HTML."""
    known = {name: options.get(name) for name in ("indent", "separators", "sort_keys")}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)  # type: ignore[arg-type]


def _render(job: dict[str, Any]) -> list[str]:
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Marks(Extension):
        """Passes over the tags that mark the assistant's words for training."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Marks, "jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda f: datetime.now().strftime(f))
    template, texts = jinja.from_string(job["template"]), []
    for messages in job["conversations"]:
        given = {"messages": messages, "add_generation_prompt": True}
        texts.append(template.render({"tools": None, "documents": None, **job["names"], **given}))
        if len(texts[-1]) > 4 * len(json.dumps(messages)) + _MOST_ADDED_CHARACTERS:
            raise ValueError(f"it wrote {len(texts[-1]):,} characters")
    return texts


def _main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_AS: _MOST_BYTES, resource.RLIMIT_CPU: _MOST_CPU_SECONDS}
        for kind, most in limits.items():
            with suppress(ValueError, OSError):  # it is lower already, or the system has none
                resource.setrlimit(kind, (most, most))
    answer: dict[str, Any]
    try:
        answer = {"texts": _render(job)}
    except _Refusal as error:
        answer = {"refusal": str(error)[:300]}
    except Exception as error:
        answer = {"failure": f"{type(error).__name__}: {str(error)[:300]}"}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    _main()
