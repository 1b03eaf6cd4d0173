"""Python runs this as it starts, when this folder is on PYTHONPATH. So child processes get the emulator."""

from tests.emulator import install

install()
