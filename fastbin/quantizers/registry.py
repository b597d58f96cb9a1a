"""Things by name: the built-in ones, and those that users add."""

from typing import Any, Generic, TypeVar

from fastbin.errors import FastbinError, unknown_choice

Entry = TypeVar("Entry")


class Registry(dict[str, Entry], Generic[Entry]):
    """A user's name may be registered again, as when a notebook's cell is rerun. A built-in one may not."""

    def __init__(self, kind: str, built_in: dict[str, Entry] | None = None) -> None:
        super().__init__(built_in or {})
        self.kind, self._built_in = kind, set(self)

    def add(self, name: str, entry: Entry) -> None:
        if not isinstance(name, str) or not name.strip():
            raise FastbinError(f"A {self.kind} is registered under a name, and {name!r} is none.")
        if name in self._built_in:
            raise FastbinError(f"{name!r} is one of fastbin's own {self.kind}s. Choose another name.")
        self[name] = entry

    def mark_built_in(self) -> None:
        """Keep the names so far from being registered again."""
        self._built_in = set(self)

    def find(self, name: str) -> Entry:
        if name not in self:
            raise self.unknown(name, list(self))
        return self[name]

    def unknown(self, name: str, choices: list[str]) -> FastbinError:
        nearest = unknown_choice(self.kind, str(name), choices)
        return FastbinError(f"{nearest} If it is your own, import the module that registers it, or pass --plugin.")


INPUT_QUANTIZERS: Registry[Any] = Registry("input quantizer")
WEIGHT_QUANTIZERS: Registry[Any] = Registry("weight quantizer")
