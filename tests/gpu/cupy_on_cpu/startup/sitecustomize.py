"""Gives every process with this folder on its path the emulated card, once it imports CuPy."""

import importlib.util
import sys


class InstallCardFirst:
    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self) if name == "cupy" else None

    def create_module(self, spec):
        from tests.gpu import cupy_on_cpu

        sys.meta_path.remove(self)
        cupy_on_cpu.install()
        self.real_spec = sys.modules["cupy"].__spec__
        return sys.modules["cupy"]

    def exec_module(self, module):
        module.__spec__ = self.real_spec


sys.meta_path.insert(0, InstallCardFirst())
