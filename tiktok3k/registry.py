"""Looks plugins up by name: built in, from an entry point, or as `package.module:Name`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name

from tiktok3k.errors import Tiktok3kError, require


@dataclass(frozen=True)
class Registry[T]:
    """The plugins of one kind. A plugin's module is imported only when it is requested."""

    kind: str
    """What error messages call these plugins, such as "exporter"."""
    plugin_type: type[T]
    entry_point_group: str
    builtins: Mapping[str, str]
    """The `package.module:Name` of each built-in plugin, by name."""

    def list_names(self) -> list[str]:
        """List the names of the built-in and the installed plugins."""
        return list({**self.builtins, **self._find_entry_points()})

    def load_plugin(self, name: str) -> T:
        """Import the plugin `name`, which is a registered name or `package.module:Name`."""
        reference = name if ":" in name else self.builtins.get(name) or self._find_entry_points().get(name)
        if reference is None:
            raise Tiktok3kError(
                f"unknown {self.kind} {name!r}; use one of {', '.join(self.list_names())}, "
                "or package.module:Name"
            )
        try:
            plugin = resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise Tiktok3kError(f"cannot import the {self.kind} {name!r}: {error}") from error
        require(
            isinstance(plugin, self.plugin_type),
            f"the {self.kind} {name!r} must be an instance of {self.plugin_type.__name__}, "
            f"got {type(plugin).__name__}",
        )
        return plugin

    def _find_entry_points(self) -> dict[str, str]:
        from importlib.metadata import entry_points  # it scans every installed package

        return {entry.name: entry.value for entry in entry_points(group=self.entry_point_group)}
