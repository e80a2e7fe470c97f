"""What the kinds check before they load anything. It imports none of their extras."""

import importlib.util
from typing import Any

from duplexfleet.errors import MissingExtraError, SetupError
from duplexfleet_workers.runtime.plugins import import_adapter
from duplexfleet_workers.runtime.settings import ModelSettings


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingExtraError(extra)


def refuse_adapter(kind: str, settings: ModelSettings) -> None:
    if settings.adapter is not None:
        raise SetupError(f"--adapter {settings.adapter} is no model class; {kind} has no hooks")


def adapter_class(path: str, base: type) -> type[Any]:
    target = import_adapter(path)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise SetupError(f"--adapter {path} is neither a model class nor a {base.__name__} class")
    return target
