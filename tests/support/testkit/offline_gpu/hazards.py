"""Finds writes to registers that Hopper's tensor cores may still be reading.

An HGMMA, IGMMA or QGMMA whose left operand is in registers reads four of them after it has been
issued, until a wait retires its group. Some Triton releases unpack the next weights into those
registers meanwhile (github.com/triton-lang/triton/issues/9433). The scan follows every path through
the machine code.
"""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ +)?([A-Z][\w.]*)\s*([^;]*);")
_DEEPEST_WAIT = 8  # no wait leaves more groups in flight, so older ones count as one


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.address:04x} {self.opcode} {', '.join(self.operands)}"


def register_hazards(sass):
    """The offending instructions in the output of `cuobjdump -sass`."""
    code = [
        Instruction(int(address, 16), bool(predicate), opcode, re.split(r"\s*,\s*", rest.strip()))
        for address, predicate, opcode, rest in _INSTRUCTION.findall(sass)
    ]
    assert code, "the listing holds no instructions"
    places = {instruction.address: place for place, instruction in enumerate(code)}
    hazards, seen = set(), set()
    # The registers that each group in flight reads, oldest first. The last group is still open.
    paths = [(0, (frozenset(),))]
    while paths:
        place, groups = state = paths.pop()
        if place == len(code) or state in seen:
            continue
        seen.add(state)
        instruction = code[place]
        if any(group & _written(instruction) for group in groups):
            hazards.add(place)
        outcomes = {_after(instruction, groups), *[groups] * instruction.predicated}
        for following in _successors(instruction, place, places):
            paths += [(following, outcome) for outcome in outcomes]
    return [str(code[place]) for place in sorted(hazards)]


def _after(instruction, groups):
    _, _, opcode, operands = instruction
    if "GMMA" in opcode:
        groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
        if operands[-1] == "gsb0":
            groups = (*groups, frozenset())
        if len(groups) > _DEEPEST_WAIT + 2:
            groups = (groups[0] | groups[1], *groups[2:])
    elif opcode == "WARPGROUP.DEPBAR.LE":
        groups = groups[-1 - int(operands[1], 16) :]
    return groups


def _successors(instruction, place, places):
    _, predicated, opcode, operands = instruction
    name = opcode.partition(".")[0]
    assert name not in ("BRX", "JMX"), f"the scan cannot follow {instruction}"
    if name in ("EXIT", "RET"):
        return [place + 1] * predicated
    if name == "BRA":
        conditional = predicated or len(operands) > 1
        return [places[int(operands[-1], 16)], *[place + 1] * conditional]
    if name == "CALL":
        return [places[int(operands[-1], 16)], place + 1]
    return [place + 1]


def _written(instruction):
    """Stores start with an address, and comparisons with predicates, so they write none."""
    _, _, opcode, operands = instruction
    name, *modifiers = opcode.split(".")
    if "GMMA" in name:
        return _registers(operands[0], int(modifiers[0].split("x")[1]) // 2)
    if name in ("BAR", "WARPSYNC", "RET"):
        return frozenset()
    after_predicate = name in ("SHFL", "LOP3") and operands[0].startswith("P")
    if "128" in modifiers or (name == "LDSM" and modifiers[-1] == "4"):
        count = 4
    elif name == "CS2R":
        count = 1 if "32" in modifiers else 2
    else:
        count = 1 + bool(
            {"64", "WIDE"} & set(modifiers) or (name, modifiers[-1:]) == ("LDSM", ["2"])
        )
    return _registers(operands[after_predicate], count)


def _registers(operand, count):
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(match[1]), int(match[1]) + count) if match else ())
