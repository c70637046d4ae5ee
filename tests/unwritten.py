"""Finds, in a kernel's machine code, stores of bytes that nothing has written.

ptxas 12.8 can put the use of an FP8 cast before the cast, so that each turn of a loop stores the last turn's bytes.
Sound code also moves unwritten bytes and then drops them, so they are followed one by one. Branches are ignored,
so it suits only kernels with one plain loop.
"""

import re

WRITTEN, UNWRITTEN = (False,) * 4, (True,) * 4
_MASKS, _WHOLE_BYTES = ("0xff", "0xffff", "0xffff0000"), ("0x8", "0x10", "0x18")


def stores_of_unwritten_bytes(sass):
    """`sass` is what nvdisasm prints."""
    registers, found = {}, []

    def read(operand, offset=0):
        number = re.search(r"(?<!U)R(\d+)", operand)
        return registers.get(int(number[1]) + offset, UNWRITTEN) if number else WRITTEN

    for instruction in re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][^;]*);", sass):
        op, *operands = re.split(r",? +", instruction.strip())
        count = (
            4 if re.search(r"\.128|LDSM.*\.4", op) else 2 if re.search(r"\.64|WIDE|CS2R$|^F(ADD|MUL|FMA)2", op) else 1
        )
        if op.startswith(("STS", "STG")):
            size = 1 if "U8" in op else 2 if "U16" in op else 4
            found += [instruction] * any(any(read(operands[-1], at)[:size]) for at in range(count))
            continue
        if op.startswith(("SHFL", "LOP3")) and operands[0].startswith("P"):
            del operands[0]
        if operands and re.fullmatch(r"R\d+", operands[0]):
            result = _result(op, operands[1:], [read(each) for each in operands[1:]])
            registers |= {int(operands[0][1:]) + at: result for at in range(count)}
    return found


def _result(op, sources, unwritten):
    if op == "PRMT" and sources[1].startswith("0x"):
        return tuple((unwritten[0] + unwritten[2])[int(sources[1], 16) >> 4 * at & 7] for at in range(4))
    if "MERGE_C" in op:
        return (any(map(any, unwritten[:-1])),) * 2 + unwritten[-1][:2]
    if op.startswith("LOP3") and sources[1] in _MASKS and sources[3] == "0xc0":
        return tuple(byte and bool(int(sources[1], 16) >> 8 * at & 1) for at, byte in enumerate(unwritten[0]))
    if op == "SHF.R.U32.HI" and sources[1] in _WHOLE_BYTES:
        return (unwritten[2] + WRITTEN)[int(sources[1], 16) // 8 :][:4]
    if (op, *sources[1:2]) in (("IMAD.U32", "0x10000"), ("SHF.L.U32", "0x10")):
        return WRITTEN[:2] + unwritten[0][:2]
    if op.startswith(("MOV", "IMAD.MOV")):
        return unwritten[0 if op.startswith("MOV") else 2]
    return UNWRITTEN if not op.startswith("LD") and any(map(any, unwritten)) else WRITTEN
