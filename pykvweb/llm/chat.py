"""Chat templates, rendered as transformers renders them. They come with the model, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from pykvweb.errors import InputError, ModelError

Messages = Sequence[Mapping[str, Any]]


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which changes the tokens.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_sandbox.filters["tojson"] = _tojson
_sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class ChatTemplate:
    def __init__(self, settings: Mapping[str, Any], own_file: str | None) -> None:
        """From tokenizer_config.json, and chat_template.jinja if there is one."""
        self._text = own_file or settings.get("chat_template")
        self.exists = isinstance(self._text, str)
        self.special_tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }

    def render(self, messages: object, tools: Sequence[Any] | None = None) -> str:
        """The prompt for the assistant's next turn."""
        valid = isinstance(messages, Sequence) and all(isinstance(m, Mapping) and "role" in m for m in messages)
        if not valid or not messages:
            raise InputError('a prompt must be a str, or a list of messages such as {"role": "user", "content": "Hi"}')
        if not isinstance(self._text, str):
            raise ModelError("this model has no chat template; give it a str, which is continued as it is")
        try:
            template = _sandbox.from_string(self._text)
            return template.render(self.special_tokens, messages=messages, tools=tools, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # a template can raise whatever its expressions can
            raise ModelError(f"the chat template failed on these messages: {type(error).__name__}: {error}") from None
