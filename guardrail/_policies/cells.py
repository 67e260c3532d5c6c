"""Quick access to the few fields of a record that every request touches."""

from ctypes import Structure
from typing import Any


def cells(record: Structure, field: str) -> Any:
    """The field as a memoryview, of one item unless it is an array.

    Among a framework's work, reading a ctypes field costs about three times as much as this.
    """
    kind: Any = dict(record._fields_)[field]  # type: ignore[arg-type]
    while not isinstance(kind, str):  # an array names its item's type, and that its format
        kind = kind._type_
    place = getattr(type(record), field)
    raw: Any = memoryview(record).cast("B")
    return raw[place.offset : place.offset + place.size].cast(kind)
