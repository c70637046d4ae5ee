"""A CRC-32 that several processes work out together, each from its own part of the bytes."""

import zlib
from typing import BinaryIO, NamedTuple

_BYTES_AT_ONCE = 2**22
_POLYNOMIAL = 0xEDB88320  # As in zlib, the highest bit stands for x⁰.
_X_TO_THE_8 = 1 << 23


class Part(NamedTuple):
    """From start / parts to stop / parts of something."""

    start: int = 0
    stop: int = 1
    parts: int = 1

    def of(self, length: int) -> slice:
        return slice(length * self.start // self.parts, length * self.stop // self.parts)


def crc_error(file: BinaryIO, offset: int, size: int, crc: int, part: Part = Part()) -> int:
    """Reads one part of the `size` bytes at `offset`. The results of all parts XOR to 0 if the bytes have that CRC."""
    own, found = part.of(size), 0
    file.seek(offset + own.start)
    for start in range(own.start, own.stop, _BYTES_AT_ONCE):
        found = zlib.crc32(file.read(min(_BYTES_AT_ONCE, own.stop - start)), found)
    return _followed_by(found, size - own.stop) ^ (0 if part.start else crc)


def _followed_by(crc: int, length: int) -> int:
    """What it adds to the CRC of a text that goes on for that many bytes: zlib's crc32_combine, which Python lacks."""
    power = _X_TO_THE_8
    while length:
        crc = _product(crc, power) if length & 1 else crc
        power, length = _product(power, power), length >> 1
    return crc


def _product(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product
