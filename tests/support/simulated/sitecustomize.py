"""With this folder on PYTHONPATH, every process that imports torch gets the simulated CUDA.

That includes Ray's workers and a served model's process. Those that need no torch pay nothing.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder


class AroundTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def exec_module(module):
            guard = ctypes.CDLL(os.environ["SIMULATED_GUARD"])  # before torch caches its hooks
            load(module)
            import simulated_cuda

            simulated_cuda.install(guard)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AroundTorch())
