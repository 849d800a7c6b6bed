"""Loads a Mach-O library on Linux, as much as tedsl's own need: enough of dyld to run their code.

Like macOS, it refuses a signed library whose pages do not match the signature.
"""

import ctypes
import hashlib
import mmap
import struct
from pathlib import Path

# What an M2 with four performance and four efficiency cores answers.
SYSCTLS = {
    "hw.logicalcpu": struct.pack("<i", 8),
    "hw.l1dcachesize": struct.pack("<q", 65536),
    "hw.l2cachesize": struct.pack("<q", 4 * 2**20),
    "hw.perflevel0.logicalcpu": struct.pack("<i", 4),
    "hw.perflevel0.l1dcachesize": struct.pack("<i", 131072),
    "hw.perflevel0.l2cachesize": struct.pack("<i", 16 * 2**20),
    "hw.perflevel0.cpusperl2": struct.pack("<i", 4),
    "hw.optional.arm.FEAT_I8MM": struct.pack("<i", 1),
    "hw.optional.arm.FEAT_BF16": struct.pack("<i", 1),
    "machdep.cpu.brand_string": b"Apple M2\0",
}
SEGMENT, SYMBOLS, DYNAMIC_SYMBOLS, DYLD_INFO, SIGNATURE = 0x19, 0x2, 0xB, 0x80000022, 0x1D
POINTER_SECTIONS = (6, 7)
LIBC = ctypes.CDLL(None)
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, Pointer, Pointer, Pointer, Size)
def sysctlbyname(name, value, size, _new, _new_size):
    answer, room = SYSCTLS.get(name.decode()), Size.from_address(size)
    if answer is None or len(answer) > room.value:
        return -1
    ctypes.memmove(value, answer, len(answer))
    room.value = len(answer)
    return 0


def commands(data):
    """The offsets of the load commands, by kind."""
    found, offset = {}, 32
    for _ in range(struct.unpack_from("<I", data, 16)[0]):
        kind, size = struct.unpack_from("<II", data, offset)
        found.setdefault(kind, []).append(offset)
        offset += size
    return found


def is_signature_right(data):
    start = struct.unpack_from("<I", data, commands(data)[SIGNATURE][0] + 8)[0]
    directory = start + struct.unpack_from(">I", data, start + 16)[0]
    hashes, _, _, count, limit, _, _, _, shift = struct.unpack_from(">5I4B", data, directory + 16)
    pages = (data[at : min(at + 2**shift, limit)] for at in range(0, limit, 2**shift))
    wanted = b"".join(hashlib.sha256(page).digest() for page in pages)
    return limit == start and data[directory + hashes :][: 32 * count] == wanted


def symbols(data):
    """Each symbol's name, whether it is exported or imported, and its address."""
    table, count, names = struct.unpack_from("<3I", data, commands(data)[SYMBOLS][0] + 8)
    entries = struct.iter_unpack("<IB3xQ", data[table : table + 16 * count])
    roles = {0x0F: "exported", 0x01: "imported"}
    return [
        (data[names + at : data.index(0, names + at)].decode(), roles.get(kind), address)
        for at, kind, address in entries
    ]


def rebases(opcodes, starts):
    """The addresses of the pointers that move with the library."""
    stream, address = iter(opcodes), 0

    def number():
        byte = next(stream)
        return byte if byte < 128 else byte - 128 + 128 * number()

    for byte in stream:
        opcode, small = divmod(byte, 16)
        if opcode == 2:
            address = starts[small] + number()
        elif opcode in (3, 4):
            address += number() if opcode == 3 else 8 * small
        elif opcode >= 5:
            count = small if opcode == 5 else 1 if opcode == 7 else number()
            step = 8 + (number() if opcode >= 7 else 0)
            yield from range(address, address + count * step, step)
            address += count * step


class Dylib:
    """Stands in for `ctypes.CDLL`. It is never unloaded."""

    def __init__(self, path):
        data = Path(path).read_bytes()
        found, table = commands(data), symbols(data)
        if SIGNATURE in found and not is_signature_right(data):
            raise OSError("code signature invalid")
        segments = [struct.unpack_from("<4Q2iI", data, at + 24) for at in found[SEGMENT]]
        memory = mmap.mmap(-1, max(start + size for start, size, *_ in segments), mmap.MAP_PRIVATE)
        self._memory = ctypes.c_char.from_buffer(memory)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        base = ctypes.addressof(self._memory)
        for start, _, offset, length, *_ in segments:
            memory[start : start + length] = data[offset : offset + length]
        offset, length = struct.unpack_from("<II", data, found[DYLD_INFO][0] + 8)
        for address in rebases(data[offset : offset + length], [each[0] for each in segments]):
            Size.from_address(base + address).value += base
        indirect = struct.unpack_from("<I", data, found[DYNAMIC_SYMBOLS][0] + 56)[0]
        for command, segment in zip(found[SEGMENT], segments, strict=True):
            for section in range(command + 72, command + 72 + 80 * segment[-1], 80):
                address, size, kind, first = struct.unpack_from("<2Q16xB3xI", data, section + 32)
                for at in range(size // 8 if kind in POINTER_SECTIONS else 0):
                    index = struct.unpack_from("<I", data, indirect + 4 * (first + at))[0]
                    name, role, _ = table[index] if index < len(table) else (None,) * 3
                    if role == "imported" and name != "dyld_stub_binder":
                        function = sysctlbyname if name == "_sysctlbyname" else LIBC[name[1:]]
                        place = Size.from_address(base + address + 8 * at)
                        place.value = ctypes.cast(function, Pointer).value
        for start, size, _, _, _, protection, _ in segments:
            assert LIBC.mprotect(Pointer(base + start), Size(size), protection) == 0
        self._exports = {name[1:]: base + at for name, role, at in table if role == "exported"}
        self._handle = ctypes.CDLL("libc.so.6")._handle

    def __getattr__(self, name):
        if name not in self._exports:
            raise AttributeError(name)
        return ctypes.CFUNCTYPE(ctypes.c_int)(self._exports[name])

    __getitem__ = __getattr__
