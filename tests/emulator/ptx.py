"""Translates the PTX that numba-cuda makes of a row kernel to C++, so that it can run without a GPU.

It knows only the integer instructions that those kernels use. As on a GPU, a misaligned access is fatal.
A thread has no barrier to wait at, and no function calls itself, so every register can be a static variable.
"""

import re

PRELUDE = """
#include <stdint.h>
#include <stdlib.h>
#include <algorithm>
using u8 = uint8_t; using u16 = uint16_t; using u32 = uint32_t; using u64 = uint64_t;
using s8 = int8_t; using s16 = int16_t; using s32 = int32_t; using s64 = int64_t;
using b8 = u8; using b16 = u16; using b32 = u32; using b64 = u64; using pred = bool; using wide = __int128;
template <class T> T& at(u64 address) { if (address % sizeof(T)) abort(); return *(T*)address; }
static u64 inserted(u64 field, u64 into, u64 start, u64 length) {
  u64 mask = (((wide)1 << length) - 1) << start;
  return into & ~mask | field << start & mask;
}
"""
OPERATORS = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^", "div": "/", "rem": "%"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SPECIAL = {"%tid.x": "threadIdx.x", "%ctaid.x": "blockIdx.x", "%ntid.x": "blockDim.x"}


def _value(name, modifiers, kind, raw):
    """The C++ expression for an instruction's result. `raw` are its source operands."""
    a, b, c = ([f"({kind})({operand})" for operand in raw] + [None] * 3)[:3]
    if name in OPERATORS:
        return f"({kind})({a} {OPERATORS[name]} {b})"
    if name in ("mul", "mad"):
        (part,) = modifiers
        product = f"(wide){a} * (wide){b}" + (f" >> {kind[1:]}" if part == "hi" else "")
        return f"({product}) + {raw[2]}" if name == "mad" else product
    if name in ("shl", "shr"):
        return f"({kind})((wide){a} {'<<' if name == 'shl' else '>>'} std::min((u32)({raw[1]}), 64u))"
    if name == "setp":
        (comparison,) = modifiers
        return f"{a} {COMPARISONS[comparison]} {b}"
    if name == "ld":
        return a if modifiers == ["param"] else f"at<{kind}>({raw[0]})"
    if name == "cvt":
        (result,) = modifiers
        return f"({result}){a}"
    if name == "bfi":
        return f"inserted({', '.join(raw)})"
    return {
        "mov": a,
        "cvta": a,
        "not": f"!{a}" if kind == "pred" else f"~{a}",
        "neg": f"-{a}",
        "min": f"std::min({a}, {b})",
        "max": f"std::max({a}, {b})",
        "selp": f"{c} ? {a} : {b}",
    }[name]


def _instruction(text):
    if guarded := re.fullmatch(r"@(!?\w+) (.*)", text):
        return f"if ({guarded[1]}) {_instruction(guarded[2])}"
    if call := re.fullmatch(r"call\.uni \((\w+)\), (\w+), (\(.*\))", text):
        return f"{call[1]} = {call[2]}{call[3]};"
    opcode, _, operands = text.partition(" ")
    name, *modifiers = opcode.split(".")
    target, *sources = (operand.strip(" []").removesuffix("+0") for operand in operands.split(","))
    if name == "ret":
        return "return func_retval0;"
    if name == "bra":
        return f"goto {target};"
    kind = modifiers.pop()
    if name == "st":
        return f"{target if modifiers == ['param'] else f'at<{kind}>({target})'} = {sources[0]};"
    return f"{target} = {_value(name, modifiers, kind, sources)};"


def _declaration(text):
    if registers := re.fullmatch(r"\.(?:reg|param) \.\w+ (\w+)(?:<(\d+)>)?", text):
        name, count = registers.groups()
        return f"static u64 {', '.join(f'{name}{at}' for at in range(int(count))) if count else name};"
    if array := re.fullmatch(r"\.(?:global|local) \.align (\d+) \.b8 (\w+)(\[\d+\].*)", text):
        alignment, name, rest = array.groups()
        return f"alignas({alignment}) static u8 {name}_bytes{rest}; static u64 {name} = (u64){name}_bytes;"
    assert text.startswith((".common", ".pragma")), text
    return ""


def _header(match):
    is_entry = match["kind"] == "entry"
    parameters = ", ".join(f"u64 {name}" for name in re.findall(r"\.param .*?(\w+)\s*(?:,|$)", match["list"]))
    linkage = 'extern "C"' if is_entry else "static"
    return f"\n!{linkage} u64 {match['name']}({parameters})\n"


def translate(ptx):
    text = re.sub(r"//.*|(?m:^\.(version|target|address_size) .*)", "", ptx)
    for name, ours in SPECIAL.items():
        text = text.replace(name, ours)
    text = text.replace("%", "").replace("$", "S")
    header = r"(\.\w+ )?\.(?P<kind>func|entry)\s+(\([^)]*\))?\s*(?P<name>\w+)\s*\((?P<list>[^)]*)\)"
    text = re.sub(header, _header, text)

    lines = [PRELUDE, "static u64 func_retval0;"]
    for piece in re.findall(r"!(?:extern|static).*\n\s*;?|[{}]|\w+:|[^\s{}][^;]*;", text):
        piece = " ".join(piece.split())
        if piece.startswith("!"):
            lines.append(piece[1:])
        elif not piece.endswith(";"):
            lines.append(f"{piece};" if piece.endswith(":") else piece)
        else:
            lines.append((_declaration if piece.startswith(".") else _instruction)(piece[:-1]))
    return "\n".join(lines)
