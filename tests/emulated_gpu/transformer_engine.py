"""Transformer Engine's real Python, over a compiled module that is written here in torch.

That checks names, arguments, sharding and checkpoints. It says nothing about the real kernels.
"""

import importlib.machinery
import os
import re
import sys
import types
from pathlib import Path

from tests.emulated_gpu import engine_kernels

# The members that Transformer Engine lists, or that the kernels know by number.
MEMBERS = {
    "DType": "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 "
    "kFloat4E2M1 kFloat8UE5M3",
    "NVTE_Fused_Attn_Backend": "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8",
}
compiled = types.ModuleType("transformer_engine_torch")


class OpenEnum(type):
    """An enumeration that gains each member when it is first asked for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = cls.__members__[name] = cls(len(cls.__members__))
        member.name = name
        setattr(cls, name, member)
        return member


def look_up(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"The emulated GPU has no kernel {name}.")

    found = engine_kernels.COMPILED.get(name, absent)
    if name[0].isupper():
        found = OpenEnum(name, (int,), {"__members__": {}})
        for member in MEMBERS.get(name, "").split():
            getattr(found, member)
    setattr(compiled, name, found)
    return found


def install():
    os.environ |= {"NVTE_PROJECT_BUILDING": "1", "NVTE_TORCH_COMPILE": "0"}  # loads no library
    compiled.__getattr__ = look_up
    compiled.__spec__ = importlib.machinery.ModuleSpec(compiled.__name__, None)
    sys.modules[compiled.__name__] = compiled


def adapt_common(common):
    def load_framework_extension(framework):
        if framework != "torch":
            raise ImportError(framework)

    common.load_framework_extension = load_framework_extension
    # `import *` must find every name that the package uses.
    files = Path(common.__file__).parents[1].glob("pytorch/**/*.py")
    used = re.findall(r"\b(?:tex|ext)\.([a-zA-Z]\w+)", "".join(map(Path.read_text, files)))
    compiled.__all__ = sorted(set(used))


ADAPTERS = {
    "transformer_engine.common": adapt_common,
    "transformer_engine.pytorch.triton.permutation": lambda module: vars(module).update(
        engine_kernels.PERMUTATION  # they tune themselves on a GPU, so they cannot be interpreted
    ),
}
