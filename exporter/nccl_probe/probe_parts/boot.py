"""The nccl-exporter probe: publishes this rank's place in its collectives, and never harms the job.

Python runs this file at start-up when its folder is on PYTHONPATH. NCCL_EXPORTER_PROBE=0 switches it off.
It needs Python 3.8 and the standard library, never imports torch and prints nothing. When the job makes a process
group, one thread starts, which reads PyTorch's Flight Recorder and keeps a record up to date in a memory file.

It is one file so that it can be mounted anywhere. Its modules are kept as text until they are needed, since a
read-only mount has no bytecode cache. What is not text must still compile on older Pythons.
"""

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SOURCES: "dict[str, str]" = {}
LOADED: "dict[str, Any]" = {}


def import_part(name: str, scope: "Any" = None, local: "Any" = None, names: "Any" = (), level: int = 0) -> "Any":
    """The parts import each other through this, so the job's `sys.modules` never holds them."""
    if not level:
        return builtins.__import__(name, scope, local, names)
    if name not in LOADED:
        module = type(sys)("nccl_probe." + name)
        vars(module)["__builtins__"] = BUILTINS
        exec(compile(SOURCES[name], "<nccl_probe." + name + ">", "exec"), vars(module))
        LOADED[name] = module
    return LOADED[name]


BUILTINS = dict(vars(builtins), __import__=import_part)


class ImportWatcher:
    """Sits on `sys.meta_path` and finds nothing. It acts at the first import after that of torch's groups."""

    started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        c10d = None if self.started else sys.modules.get("torch.distributed.distributed_c10d")
        if c10d and not getattr(c10d.__spec__, "_initializing", False):
            self.started = True
            try:
                import_part("runner", level=1).Runner(c10d).install()
            except Exception:
                return

    def invalidate_caches(self) -> None:
        return


def run_next_sitecustomize() -> None:
    """Import the sitecustomize that this file hides, so that it runs, and fails, just as it would have."""
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    # Only later folders, so that two copies of this file cannot call each other for ever.
    later = [folder for folder in folders[folders.index(here) :] if folder != here] if here in folders else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if (
        sys.version_info >= (3, 8)
        and "ImportWatcher" not in [type(finder).__name__ for finder in sys.meta_path]
        and import_part("pristine", level=1).switched_on()
    ):
        sys.meta_path.insert(0, ImportWatcher())
    run_next_sitecustomize()
