"""A plug-in's file and the modules beside it, read once and imported from memory.

Workers receive the text and not the path, so they need no shared disk, and an edit during a run
has no effect on it. Each bundle is a private package named after its content: two plug-ins can each
have a `helpers.py`, and an edited file is never served from `sys.modules`.
"""

import ast
import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from simstudy.core.hashing import hash_bytes, hash_json

_INSTALLED_BUNDLES: dict[str, SourceBundle] = {}


def find_module_file(directory: Path, module: str) -> Path | None:
    """Return the source file of a dotted `module` under `directory`, if there is one."""
    stem = module.replace(".", "/")
    candidates = (directory / name for name in (f"{stem}/__init__.py", f"{stem}.py"))
    return next((path for path in candidates if path.is_file()), None)


def _list_imports(source: bytes, package: tuple[str, ...]) -> Iterator[str]:
    """Yield each dotted name in an import statement, and its parent packages."""
    with suppress(SyntaxError):  # importing the module reports it
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                parents = package[: len(package) + 1 - level] if level else ()
                for alias in node.names:
                    name = ".".join(filter(None, [*parents, module, alias.name]))
                    yield from accumulate(name.split("."), "{}.{}".format)


@dataclass(frozen=True)
class SourceBundle:
    """Source files by their paths from `directory`. It is also their finder and loader."""

    directory: str
    files: Mapping[str, bytes]

    @classmethod
    def read(cls, directory: Path, file: Path) -> Self:
        """Read `file` and the modules under `directory` that its import statements name."""
        files, pending = dict[str, bytes](), [file]
        while pending:
            path = pending.pop().relative_to(directory)
            if path.as_posix() in files:
                continue
            source = (directory / path).read_bytes().replace(b"\r\n", b"\n")
            files[path.as_posix()] = source
            for module in _list_imports(source, path.parent.parts):
                if module.partition(".")[0] not in {"simstudy", *sys.stdlib_module_names}:
                    pending += filter(None, [find_module_file(directory, module)])
        return cls(str(directory), files)

    @cached_property
    def digest(self) -> str:
        return hash_json({name: hash_bytes(source) for name, source in self.files.items()})

    @cached_property
    def package(self) -> str:
        # The directory is included because a module may read the files beside it.
        return f"plugin_{hash_json(self.directory, self.digest)[:12]}"

    @cached_property
    def modules(self) -> dict[str, str]:
        """The file of each module, by its dotted name."""
        stems = {file.removesuffix(".py").removesuffix("/__init__"): file for file in self.files}
        return {stem.replace(".", "_").replace("/", "."): file for stem, file in stems.items()}

    def import_file(self, file: str) -> ModuleType:
        (module,) = (name for name, path in self.modules.items() if path == file)
        return import_module(_install_bundle(self, f"{self.package}.{module}"))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != self.package or (module and not self._has_module(module)):
            return None
        is_package = self.modules.get(module, "__init__.py").endswith("__init__.py")
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := self.modules.get(module.__name__.partition(".")[2]):
            module.__file__ = str(Path(self.directory, file))
            module.__name__ = BundledModuleName(module.__name__)
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import_module}
            code = compile(self.files[file], module.__file__, "exec", dont_inherit=True)
            exec(code, vars(module))

    def _has_module(self, module: str) -> bool:
        return any(f"{name}.".startswith(f"{module}.") for name in self.modules)

    def _import_module(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Implement the `import` statement of the bundled files, which searches them first."""
        root = name.partition(".")[0]
        # A file called lifelines.py that imports lifelines means the library.
        importer = (globals or {}).get("__name__")
        is_self_import = importer == f"{self.package}.{root}" and f"{root}.py" in self.files
        if level or is_self_import or not self._has_module(root):
            return __import__(name, globals, locals, fromlist or (), level)
        module = __import__(f"{self.package}.{name}", fromlist=fromlist or ())
        return module if fromlist else sys.modules[f"{self.package}.{root}"]


def _install_bundle(bundle: SourceBundle, module: str) -> str:
    if bundle.package not in _INSTALLED_BUNDLES:
        _INSTALLED_BUNDLES[bundle.package] = bundle
        sys.meta_path.insert(0, bundle)
    return module


class BundledModuleName(str):
    """A module name whose pickle includes the module's bundle.

    Pickle stores a function or class as its module's name and its own. With this as the first,
    anything that a plug-in defines can be unpickled in any process, however deeply it is nested.
    """

    @property
    def bundle(self) -> SourceBundle:
        return _INSTALLED_BUNDLES[self.partition(".")[0]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_bundle, (self.bundle, "".join(self))
