"""Detectors are classes whose fields are their own options."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, create_model

Kind = TypeVar("Kind", bound=type[BaseModel])


class Plugin(BaseModel):
    """`--help` imports every plugin, so each imports torch only inside its methods."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def from_options(cls, options: BaseModel) -> Self:
        return cls(**options.model_dump(include=set(cls.model_fields), exclude_unset=True))


def with_options_of(*registries: Mapping[str, type[Plugin]]) -> Callable[[Kind], Kind]:
    """Give a command's options the fields of every registered plugin."""
    plugins = [plugin for registry in registries for plugin in registry.values()]
    fields: dict[str, Any] = {name: (f.annotation, f) for plugin in plugins for name, f in plugin.model_fields.items()}

    def extended(kind: Any) -> Any:
        return create_model(kind.__name__, __base__=kind, __doc__=kind.__doc__, __module__=kind.__module__, **fields)

    return extended
