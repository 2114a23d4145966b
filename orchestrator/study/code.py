"""A function of the user's own, which a study writes as `file.py:function`, and the files that it needs.

They are held as bytes and imported from memory. So they reach workers that share no disk, an edit cannot change
a running sweep, and neither `sys.path` nor the user's folder is touched.
"""

import ast
import builtins
import hashlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, Self

from orchestrator.errors import UserError, did_you_mean
from orchestrator.hashing import key_of

PACKAGE = "orchestrate_user_code_"


@dataclass(frozen=True)
class CodeRef:
    file: Path
    function: str

    @classmethod
    def parse(cls, value: object) -> Self | None:
        """The reference that a setting's value makes, or None if it is not one."""
        file, _, function = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return cls(Path(file), function) if file.endswith(".py") else None

    def at(self, file: str | Path) -> Self:
        """The same function in another copy of the file."""
        return replace(self, file=Path(file))

    def read(self) -> "Code":
        """The file as it is now, with each neighbour that it imports, directly or not. None of them is run."""
        if not self.function.isidentifier():
            raise UserError(f"'{self}' does not end in a function's name. Write file.py:function.")
        files: dict[str, bytes] = {}
        waiting, folder = [self.file.name], self.file.parent
        while waiting:
            if (name := waiting.pop()) not in files:
                try:
                    files[name] = (folder / name).read_bytes()
                except OSError as error:
                    problem = f"cannot read {folder / name} ({error.strerror}). Correct the path."
                    raise UserError(problem) from None
                waiting += [each for each in _imported(name, files[name]) if (folder / each).is_file()]
        return Code(self, files)

    def __str__(self) -> str:
        return f"{self.file}:{self.function}"


@dataclass(frozen=True)
class Code:
    ref: CodeRef
    files: dict[str, bytes] = field(hash=False)
    """By their paths from the folder of the function's own file."""

    @property
    def digest(self) -> str:
        """Of the files' content. It does not change when they are moved, or the function's file is renamed."""
        others = {name: hashlib.sha256(source).hexdigest() for name, source in self.files.items()}
        own = others.pop(self.ref.file.name)
        return key_of(own, others) if others else own[:16]

    @property
    def key(self) -> str:
        return f"{self.ref.function}-{self.digest}"

    def function(self) -> Callable[..., Any]:
        """Runs the files, once in each process."""
        package = PACKAGE + key_of(str(self.ref.file), self.digest)
        if not any(getattr(finder, "package", None) == package for finder in sys.meta_path):
            sys.meta_path.insert(0, _Importer(package, self))
        with explained(f"cannot load {self.ref.file}:"):
            members = vars(import_module(f"{package}.{_module_name(self.ref.file.name)}"))
        if not callable(function := members.get(self.ref.function)):
            offered = [name for name, value in members.items() if callable(value)]
            hint = did_you_mean(self.ref.function, offered) if offered else "Define it there."
            raise UserError(f"{self.ref.file} has no function '{self.ref.function}'. {hint}")
        return function


@contextmanager
def explained(before: str, after: str = "") -> Iterator[None]:
    """Turns whatever the user's code raises into a UserError that gives its file and line."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{before} {describe(error)}. {after}".strip()) from error


def describe(error: BaseException) -> str:
    """The error's first line, and the last line of the user's code that it passed through, if any."""
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(PACKAGE)
    ]
    place = places[-1] if places and not isinstance(error, SyntaxError) else ""  # That names its own.
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0] + place


def _imported(file: str, source: bytes) -> Iterator[str]:
    """Each file that an import statement anywhere in `source` could mean."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Running it will say what is wrong.
        return
    package = PurePosixPath(file).parent.parts
    for node in ast.walk(tree):
        modules = []
        if isinstance(node, ast.Import):
            modules = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            base = [*start, *(node.module.split(".") if node.module else [])]
            modules = [[*base, alias.name] for alias in node.names]
        for parts in modules:
            for path in ("/".join(parts[: depth + 1]) for depth in range(len(parts))):
                yield from (f"{path}.py", f"{path}/__init__.py")


def _module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace(".", "_").replace("/", ".")


class _Importer(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Serves the files as the modules of one package, in which `import blocks` means the neighbour."""

    def __init__(self, package: str, code: Code) -> None:
        self.package, folder = package, code.ref.file.parent
        self.sources = {str(folder / name): source for name, source in code.files.items()}
        self.paths = {f"{package}.{_module_name(name)}": str(folder / name) for name in code.files}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in self.paths:
            return spec_from_loader(name, self)
        return ModuleSpec(name, None, is_package=True) if self._holds(name) else None

    def get_filename(self, fullname: str) -> str:
        return self.paths[fullname]

    def get_data(self, path: str) -> bytes:
        return self.sources[path]

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _holds(self, name: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for module in self.paths)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = f"{self.package}.{name.partition('.')[0]}"
        if level or not self._holds(top):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[top]
