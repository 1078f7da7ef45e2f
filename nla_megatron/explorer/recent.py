"""A cache that is filled by hand, for values that are made in batches or cannot be made again."""

from collections import OrderedDict


class Recent[Key, Value]:
    """Holds the `size` values that were last put or got."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Key, value: Value) -> None:
        self._values[key] = value
        if len(self._values) > self._size:
            self._values.popitem(last=False)
