"""An OpenGL buffer for MuJoCo to draw in, with no window."""

from __future__ import annotations

import copy
import os
import weakref
from typing import Any

import mujoco
import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.rendering import opengl_context

_SHADOW_PIXELS = 1024  # along a side of the shadow map. MuJoCo's own 4,096 is for a large image


def _free(contexts: dict[str, Any]) -> None:
    """MuJoCo frees its buffers in whichever OpenGL context is current, so that must be their own."""
    contexts["opengl"].make_current()
    contexts["mujoco"].free()
    contexts["opengl"].free()
    contexts.clear()


class Canvas:
    """It is freed by `close`, when it is dropped, or before Python shuts OpenGL down."""

    def __init__(self, model: Any, size: tuple[int, int]) -> None:
        self._size = height, width = size
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._process = os.getpid()
        plain = copy.copy(model)
        plain.vis.global_.offwidth = width
        plain.vis.global_.offheight = height
        plain.vis.quality.offsamples = 0  # multisampling is slow, and would blend the edges of masks
        plain.vis.quality.shadowsize = _SHADOW_PIXELS

        opengl = opengl_context(width, height)
        opengl.make_current()
        context = mujoco.MjrContext(plain, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        self._contexts = {"opengl": opengl, "mujoco": context}
        self.close = weakref.finalize(self, _free, self._contexts)

    def is_usable(self) -> bool:
        """A forked worker needs a canvas of its own."""
        return self.close.alive and self._process == os.getpid()

    def draw(self, scene: Any) -> Array:
        """uint8 (height, width, 3)"""
        self._contexts["opengl"].make_current()
        mujoco.mjr_render(self._viewport, scene, self._contexts["mujoco"])
        pixels = np.empty((*self._size, 3), np.uint8)
        mujoco.mjr_readPixels(pixels, None, self._viewport, self._contexts["mujoco"])
        return pixels[::-1].copy()  # OpenGL's rows run upwards

    def depth_buffer(self) -> Array:
        """Of what was just drawn: (height, width), from 0 at the near plane to 1 at the far one."""
        buffer = np.empty(self._size, np.float32)
        mujoco.mjr_readPixels(None, buffer, self._viewport, self._contexts["mujoco"])
        return buffer[::-1].astype(float)
