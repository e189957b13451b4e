"""Gives each of the user's Python files a module name under which a spawned process can import it too.

Pickle sends a function as its module's name. A file's own name won't do: `math_verify.py` would hide the library.
So the files are submodules of this one, and whichever process imports one has first installed the finder below.
"""

import importlib.abc
import importlib.util
import re
import sys
import zlib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__path__: list[str] = []


def run_file(source: str) -> ModuleType:
    """Runs the file's source, never cached bytecode, which can miss a quick edit. Its folder joins `sys.path`."""
    file = Path(source).absolute()
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = importlib.util.module_from_spec(_spec_of(file))
    sys.modules[module.__name__] = module
    _Importer().exec_module(module)
    return module


def _spec_of(file: Path) -> ModuleSpec:
    stem = re.sub(r"\W", "_", file.stem)
    return ModuleSpec(f"{__name__}.{stem}_{zlib.crc32(bytes(file)):08x}", _Importer(), origin=str(file))


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """multiprocessing hands `sys.path` down, and the file's folder is on it."""
        if not name.startswith(f"{__name__}."):
            return None
        specs = (_spec_of(file) for folder in reversed(sys.path) for file in Path(folder).absolute().glob("*.py"))
        return next((spec for spec in specs if spec.name == name), None)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        module.__file__ = source = module.__spec__.origin
        exec(compile(Path(source).read_bytes(), source, "exec"), vars(module))


sys.meta_path.append(_Importer())
