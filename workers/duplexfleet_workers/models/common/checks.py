"""Checks of a kind's flags and packages, made before any weights are loaded.

Importing this module needs none of the optional packages, so that it can report the missing ones.
"""

import importlib
import importlib.util
from typing import Any

from duplexfleet.errors import MissingExtraError, SetupError, excerpt
from duplexfleet_workers.sdk.plugins import import_adapter
from duplexfleet_workers.sdk.settings import ModelSettings


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingExtraError(extra)


def require_imports(needed_by: str, extra: str, *modules: str) -> None:
    """Import each module, since one that was compiled for another torch is found but fails."""
    faults = []
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # A native extension can raise nearly any type as it loads.
            faults.append(f"{module} ({excerpt(str(error), 160)})")
    if faults:
        raise SetupError(
            f"{needed_by} cannot import {', '.join(faults)}: install the `{extra}` extra as "
            "docs/deploy.md says"
        )


def refuse_adapter(kind: str, settings: ModelSettings) -> None:
    """For a kind without hooks. An `--adapter` that names a model class never reaches a kind."""
    if settings.adapter is not None:
        raise SetupError(f"--adapter {settings.adapter} is no model class; {kind} has no hooks")


def adapter_class(path: str, base: type) -> type[Any]:
    target = import_adapter(path)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise SetupError(f"--adapter {path} is neither a model class nor a {base.__name__} class")
    return target


def plug_in_class(path: str, base: type, flag: str) -> type[Any]:
    """The class that `flag` names, for one stage of a model."""
    target = import_adapter(path, flag)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise SetupError(f"{flag} {path} is not a {base.__name__} class")
    return target
