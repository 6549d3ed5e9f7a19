"""Python runs this as it starts. It installs the emulated GPU once a process imports torch."""

import importlib.machinery
import os
import sys


def install_device(_):
    from tests.emulated_gpu import device

    device.install()


def after_import(name):
    """What to call with a module once it has been imported, if anything."""
    if name == "torch":
        return install_device
    if name == "triton":
        from tests.emulated_gpu.kernels import adapt_triton

        return adapt_triton
    if name.startswith("transformer_engine") and os.environ.get("EMULATED_TRANSFORMER_ENGINE"):
        from tests.emulated_gpu.transformer_engine import ADAPTERS

        return ADAPTERS.get(name)
    return None


class Finder:
    def find_spec(self, name, path=None, target=None):
        if not name.startswith(("torch", "triton", "transformer_engine")) or "torch." in name[:6]:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            if adapt := after_import(name):
                adapt(module)

        spec.loader.exec_module = exec_module
        return spec


if os.environ.get("EMULATED_GPUS"):
    sys.meta_path.insert(0, Finder())
