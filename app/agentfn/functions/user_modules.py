"""Read the globals of the user's modules, and the top-level statements that define them."""

import ast
import importlib.util
import linecache
import re
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

type Namespace = dict[str, Any]
type Import = ast.Import | ast.ImportFrom

_LIBRARY_PACKAGES = {"agentfn", *sys.stdlib_module_names}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Origin(NamedTuple):
    """Where a module creates a value: a global's name, or the line number of a statement."""

    namespace: Namespace
    location: str | int


class UserModules:
    """The modules outside site-packages and the standard library, and those in `packages`."""

    def __init__(self, packages: Iterable[str] = ()) -> None:
        self.packages = set(packages)
        self._sources: dict[str, str] = {}

    def __contains__(self, module_name: str) -> bool:
        if (package := get_package(module_name)) in _LIBRARY_PACKAGES:
            return False
        if package in self.packages:
            return True
        if module := sys.modules.get(module_name) or sys.modules.get(package):
            path = getattr(module, "__file__", None)
        else:  # a lazy import that has not run
            spec = importlib.util.find_spec(package) if package else None
            path = spec and spec.origin
        return not re.search(r"(site|dist)-packages", path or "")

    def read_global(self, namespace: Namespace, name: str) -> Any:
        """Return the value of a global, and resolve it first if it is a lazy import.

        A `lazy import` of a library is not run. It gives its qualified name instead, also when it
        has been resolved, as that depends on what else the process has imported.
        """
        if "lazy " in (source := self._read_source(namespace)):
            match _index_source(source).imports.get(name):
                case [(statement, alias)] if statement.is_lazy:
                    module_name = _get_imported_module(statement, alias, namespace)
                    if module_name not in self:
                        return f"{module_name}:{alias.name}"
        value = namespace[name]
        if type(value) is not types.LazyImportType:
            return value
        try:
            return value.resolve()
        except Exception:  # Python raises it again if the code uses the name
            return None

    def iter_globals(
        self, namespace: Namespace, names: Sequence[str], parents: Sequence[object] = ()
    ) -> Iterator[tuple[Origin, Any]]:
        """Yield the globals in `names`. For a user module, yield its attributes in `names`."""
        for name in names:
            if name not in namespace:
                continue
            value = self.read_global(namespace, name)
            if not issubclass(type(value), types.ModuleType):
                yield Origin(namespace, name), value
            elif value not in parents and value.__name__ in self:
                for attribute in set(names) - vars(value).keys():
                    with suppress(Exception):  # this imports a pending `lazy import package.module`
                        getattr(value, attribute)
                yield from self.iter_globals(vars(value), names, (*parents, value))

    def collect_statements(self, origins: Iterable[Origin]) -> list[str]:
        """Return the source of the statements at `origins`, and of those that they depend on."""
        pending, visited, sources = list(origins), set(), set()
        while pending:
            namespace, location = pending.pop()
            if (key := (id(namespace), location)) in visited:
                continue
            visited.add(key)
            if namespace.get("__name__", "") not in self:
                continue
            index = _index_source(self._read_source(namespace))
            imports = index.imports.get(str(location))
            for statement, alias in imports or index.imports.get("*", []):
                module = sys.modules.get(_get_imported_module(statement, alias, namespace))
                if module and isinstance(statement, ast.ImportFrom):
                    pending.append(Origin(vars(module), alias.name if imports else location))
            for source, names in () if imports else index.statements.get(location, ()):
                sources.add(source)
                pending += (origin for origin, _ in self.iter_globals(namespace, names))
        return sorted(sources)

    def _read_source(self, namespace: Namespace) -> str:
        if (path := namespace.get("__file__") or "") not in self._sources:
            self._sources[path] = "".join(linecache.getlines(path, namespace))
        return self._sources[path]


def get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


class _SourceIndex(NamedTuple):
    # By the name that the import binds.
    imports: dict[str, list[tuple[Import, ast.alias]]]
    # Each other statement's source and identifiers, by the names that it may bind or mutate, and by
    # its line numbers.
    statements: dict[str | int, list[tuple[str, list[str]]]]


@lru_cache(maxsize=64)
def _index_source(source: str) -> _SourceIndex:
    index, lines = _SourceIndex(defaultdict(list), defaultdict(list)), source.split("\n")
    try:
        body = ast.parse(source).body
    except SyntaxError:  # the file was edited after it was imported
        body = []
    for statement in body:
        for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    index.imports[alias.asname or get_package(alias.name)].append((node, alias))
        first_line = min(n.lineno for n in (statement, *getattr(statement, "decorator_list", ())))
        last_line = statement.end_lineno or first_line
        entry = "\n".join(lines[first_line - 1 : last_line]), _list_identifiers(statement)
        for location in (*_list_targets(statement), *range(first_line, last_line + 1)):
            index.statements[location].append(entry)
    return index


def _list_targets(statement: ast.stmt) -> list[str]:
    """Return the global names that a top-level statement may bind or mutate."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
            return []
        case ast.Assign(targets):
            return _list_identifiers(*targets)
        case ast.AnnAssign(target) | ast.AugAssign(target) | ast.TypeAlias(target):
            return _list_identifiers(target)
    nested = [node.name for node in ast.walk(statement) if isinstance(node, _DEFINITIONS)]
    return _list_identifiers(statement) + nested


def _list_identifiers(*trees: ast.AST) -> list[str]:
    nodes = (n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Name | ast.Attribute))
    return sorted({node.id if isinstance(node, ast.Name) else node.attr for node in nodes})


def _get_imported_module(statement: Import, alias: ast.alias, namespace: Namespace) -> str:
    if isinstance(statement, ast.Import):
        return alias.name
    name = "." * statement.level + (statement.module or "")
    try:
        return importlib.util.resolve_name(name, namespace.get("__package__"))
    except ImportError:  # a relative import outside a package, in a branch that did not run
        return name
