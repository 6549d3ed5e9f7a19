"""Python runs this as it starts. It installs the emulated GPU once a process imports torch."""

import importlib.machinery
import os
import sys


def install_device(_):
    from tests.emulated_gpu import device

    device.install()


def adapter_of(name):
    """What to call with a module once it has been imported, if anything."""
    if name == "torch":
        return install_device
    if not name.startswith(("triton", "transformer_engine")):
        return None
    import torch  # noqa: F401, so that the device is installed before these load

    from tests.emulated_gpu import kernels, transformer_engine

    return ({"triton": kernels.adapt_triton} | transformer_engine.ADAPTERS).get(name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        adapt = adapter_of(name)
        spec = adapt and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            adapt(module)

        spec.loader.exec_module = exec_module
        return spec


if os.environ.get("EMULATED_GPUS"):
    sys.meta_path.insert(0, Finder())
