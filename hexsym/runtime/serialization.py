"""Explicit maps from dataclass fields to stored keys, so that a rename cannot change a format."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

STORED_KEYS: dict[type, dict[str, str]] = {}
"""For each class declared with :func:`stored_keys`, the stored key of each stored field."""


def stored_keys[T](**keys: str | None) -> Callable[[type[T]], type[T]]:
    """Declare the key under which each field of a dataclass is stored; None if it is not stored.

    Raises:
        TypeError: At class definition, unless ``keys`` names exactly the class's fields.
    """

    def register_class(cls: Any) -> Any:
        if mismatched := keys.keys() ^ {field.name for field in fields(cls)}:
            raise TypeError(f"{cls.__name__}: keys and fields differ: {sorted(mismatched)}")
        STORED_KEYS[cls] = {name: key for name, key in keys.items() if key is not None}
        return cls

    return register_class


def to_record(instance: object) -> dict[str, Any]:
    """Return the fields of ``instance`` by stored key. Arrays are not copied.

    Instances of other stored classes become records too, including those inside dicts.
    """
    keys = STORED_KEYS[type(instance)]
    return {key: _convert_value(getattr(instance, name)) for name, key in keys.items()}


def from_record[T](cls: type[T], record: Mapping[str, Any]) -> T:
    """Construct ``cls`` from values by stored key. A missing key takes the field's default.

    Raises:
        KeyError: If ``record`` has a key that ``cls`` does not declare.
    """
    names = {key: name for name, key in STORED_KEYS[cls].items()}
    return cls(**{names[key]: value for key, value in record.items()})


def _convert_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_value(item) for key, item in value.items()}
    return to_record(value) if type(value) in STORED_KEYS else value
