"""In every Python process under ./run: the shim loads just before torch, and simcuda just after."""

import ctypes
import importlib
import importlib.util
import os
import sys


class _AroundTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # A look-up alone imports nothing.
        load = spec.loader.exec_module

        def exec_module(module):
            ctypes.CDLL(os.environ["SIMCUDA_SHIM"])
            load(module)
            importlib.import_module("simcuda").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AroundTorch())
