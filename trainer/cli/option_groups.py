"""Lets a command take a dataclass, whose fields become its flags. So each is declared in one place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

from conceptry.utils.errors import UserError


def with_option_groups(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass stands for a flag for each of its fields that has an `Option`."""
    parameters = signature(function).parameters.values()
    groups = {
        parameter.name: parameter.annotation for parameter in parameters if is_dataclass(parameter.annotation)
    }

    @wraps(function)
    def command(**values: Any) -> None:
        built = {
            name: group(**{field.name: _value(field, values.pop(field.name)) for field in _fields(group)})  # type: ignore[operator]
            for name, group in groups.items()
        }
        function(**values, **built)

    flags = [parameter for parameter in parameters if parameter.name not in groups]
    flags += [_flag(field) for group in groups.values() for field in _fields(group)]
    command.__signature__ = Signature([flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return command


def _fields(group: Any) -> Iterator[Parameter]:
    fields = signature(group).parameters.values()
    return (field for field in fields if get_origin(field.annotation) is Annotated)


def _flag(field: Parameter) -> Parameter:
    """A sequence or a mapping is a flag that may be repeated."""
    kind, option = get_args(field.annotation)
    if get_origin(kind) in (Sequence, Mapping):
        return field.replace(annotation=Annotated[list[str] | None, option], default=None)
    return field


def _value(field: Parameter, given: Any) -> Any:
    kind, option = get_args(field.annotation)
    if get_origin(kind) is Mapping:
        return dict(_pair(text, f"--{field.name} takes {option.metavar}") for text in given or ())
    return tuple(given or ()) if get_origin(kind) is Sequence else given


def _pair(text: str, rule: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in text.rpartition("="))
    if not key or not value:
        raise UserError(f"{rule}, such as filename=image, not '{text}'.")
    return key, value
