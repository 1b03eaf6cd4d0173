"""Finding things in a MuJoCo model by name.

A shape is a geom or a site. Shapes are numbered: the geoms first, and then the sites.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import mujoco
import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.checks import unknown

NO_SHAPE = -1  # the sky. As an index, it is the last row of a table that has a row more than there are shapes
_COUNTS = {"site": "nsite", "geom": "ngeom", "body": "nbody", "joint": "njnt", "camera": "ncam"}
_POSITIONS = {"site": "site_xpos", "geom": "geom_xpos", "body": "xpos"}


def as_names(argument: str, value: Any) -> list[str]:
    """One name, or a list of them, as a list."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of names, got {value!r}")
    return list(names)


def ids_by_name(model: Any, kind: str) -> dict[str, int]:
    things = (getattr(model, kind)(number) for number in range(getattr(model, _COUNTS[kind])))
    return {thing.name: thing.id for thing in things if thing.name}


def _unknown_object(model: Any, name: str) -> ValueError:
    names = [known for kind in _POSITIONS for known in ids_by_name(model, kind)]
    return unknown("body, geom or site", name, names)


def bodies_of_shapes(model: Any) -> Array:
    return np.concatenate([model.geom_bodyid, model.site_bodyid])


def shapes_named(model: Any, name: str) -> list[int]:
    """The geom and the site of that name, and the shapes of the body of that name."""
    geoms, sites, bodies = (ids_by_name(model, kind) for kind in ("geom", "site", "body"))
    if name not in geoms | sites | bodies:
        raise _unknown_object(model, name)
    shapes = set(np.flatnonzero(bodies_of_shapes(model) == bodies.get(name, -1)).tolist())
    if name in geoms:
        shapes.add(geoms[name])
    if name in sites:
        shapes.add(model.ngeom + sites[name])
    return sorted(shapes)


def numbering(model: Any, names: Iterable[str]) -> Array:
    """A table from a shape to the number of its name, counted from 1. Other shapes and the sky give 0."""
    table = np.zeros(model.ngeom + model.nsite + 1, np.uint8)
    for number, name in enumerate(names, start=1):
        table[shapes_named(model, name)] = number
    return table


class Points:
    """The centres of named sites, geoms or bodies. A name that several have means the first of those."""

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        places: dict[str, tuple[str, int]] = {}
        for kind, field in reversed(_POSITIONS.items()):
            places |= {name: (field, number) for name, number in ids_by_name(model, kind).items()}
        for name in names:
            if name not in places:
                raise _unknown_object(model, name)
        self._places = [places[name] for name in names]

    def __call__(self, data: Any) -> Array:
        """Their positions in the world: (points, 3)."""
        return np.array([getattr(data, field)[number] for field, number in self._places])


def _driven_bodies(model: Any) -> Iterable[int]:
    """Those that an actuator acts on, and those that are welded to a mocap body."""
    kinds = mujoco.mjtTrn
    for kind, (target, _) in zip(model.actuator_trntype.tolist(), model.actuator_trnid.tolist(), strict=True):
        if kind in (kinds.mjTRN_JOINT, kinds.mjTRN_JOINTINPARENT):
            yield model.jnt_bodyid[target]
        elif kind in (kinds.mjTRN_SITE, kinds.mjTRN_SLIDERCRANK):
            yield model.site_bodyid[target]
        elif kind == kinds.mjTRN_TENDON:
            first = model.tendon_adr[target]
            for wrap in range(first, first + model.tendon_num[target]):
                if model.wrap_type[wrap] == mujoco.mjtWrap.mjWRAP_JOINT:
                    yield model.jnt_bodyid[model.wrap_objid[wrap]]
                elif model.wrap_type[wrap] == mujoco.mjtWrap.mjWRAP_SITE:
                    yield model.site_bodyid[model.wrap_objid[wrap]]
        elif kind == kinds.mjTRN_BODY:
            yield target
    for number in np.flatnonzero(model.eq_type == mujoco.mjtEq.mjEQ_WELD):
        ends = np.array([model.eq_obj1id[number], model.eq_obj2id[number]])
        if hasattr(model, "eq_objtype") and model.eq_objtype[number] == mujoco.mjtObj.mjOBJ_SITE:
            ends = model.site_bodyid[ends]
        if (model.body_mocapid[ends] >= 0).any():
            yield from ends


def robot_joints(model: Any) -> list[int]:
    """The hinges and slides of each tree of bodies that is driven. Objects and targets are other trees."""
    roots = model.body_rootid[list(_driven_bodies(model))]
    is_driven = np.isin(model.body_rootid[model.jnt_bodyid], roots)
    has_encoder = np.isin(
        model.jnt_type, [int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)]
    )
    return [int(joint) for joint in np.flatnonzero(is_driven & has_encoder)]


def joints_named(model: Any, names: Sequence[str]) -> list[int]:
    joints = ids_by_name(model, "joint")
    for name in names:
        if name not in joints:
            raise unknown("joint", name, joints)
    return [joints[name] for name in names]


def joint_columns(model: Any, joints: Sequence[int]) -> tuple[Array, Array]:
    """Where those joints are in qpos, and in qvel. A ball or a free joint has several numbers in each."""
    joint_of_position = np.searchsorted(model.jnt_qposadr, np.arange(model.nq), side="right") - 1
    positions = [at for joint in joints for at in np.flatnonzero(joint_of_position == joint)]
    speeds = [at for joint in joints for at in np.flatnonzero(model.dof_jntid == joint)]
    return np.array(positions, int), np.array(speeds, int)
