"""The parts that we use of XLA's call frame, as `xla/ffi/api/c_api.h` in jaxlib lays them out."""

import ctypes
from ctypes import Structure, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from jaxcnn.kernels.compiler.memory import Pointer, local

#: The oldest version of the interface that has all of these.
API_VERSION = 0, 3
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8

_HEAD: list[Any] = [("struct_size", c_size_t), ("extension_start", c_void_p)]


def _pointers(*names: str) -> list[Any]:
    return [(name, c_void_p) for name in names]


class Version(Structure):
    _fields_ = (*_HEAD, ("major_version", c_int32), ("minor_version", c_int32))


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Version), ("traits", c_int32))


class Extension(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int32), ("next", c_void_p))


class MetadataExtension(Structure):
    _fields_ = (("extension_base", Extension), ("metadata", c_void_p))


class Buffer(Structure):
    _fields_ = (
        *_HEAD,
        ("dtype", c_int32),
        ("data", c_void_p),
        ("rank", c_int64),
        ("dims", c_void_p),
    )


class Args(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), *_pointers("types", "args"))


class Rets(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), *_pointers("types", "rets"))


class Attrs(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), *_pointers("types", "names", "attrs"))


class ArrayAttribute(Structure):
    _fields_ = (("dtype", c_int32), ("size", c_size_t), ("data", c_void_p))


class CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        *_pointers("api", "ctx"),
        ("stage", c_int32),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )


class Api(Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", Version),
        *_pointers("internal_api", "XLA_FFI_Error_Create"),
        *_pointers("_details", "XLA_FFI_Error_Destroy"),
        ("_unused", c_void_p * 8),
        *_pointers("XLA_FFI_ThreadPool_Schedule", "XLA_FFI_ThreadPool_NumThreads"),
    )


class ErrorCreateArgs(Structure):
    _fields_ = (*_HEAD, ("message", c_void_p), ("errc", c_int32))


class ErrorDestroyArgs(Structure):
    _fields_ = (*_HEAD, ("error", c_void_p))


class ScheduleArgs(Structure):
    _fields_ = (*_HEAD, *_pointers("ctx", "task", "data"))


class NumThreadsArgs(Structure):
    _fields_ = (*_HEAD, *_pointers("ctx", "num_threads"))


class Record:
    """A struct in memory. Indexing gives a pointer to a field; dots lead into nested structs."""

    def __init__(self, layout: type[Structure], start: Pointer) -> None:
        self.layout, self.start = layout, start.viewed_as("uint8")

    @classmethod
    def on_stack(cls, layout: type[Structure]) -> "Record":
        """The arguments for a function of XLA's, with the head that each of them starts with."""
        record = cls(layout, local(ctypes.sizeof(layout)))
        record["struct_size"].write(ctypes.sizeof(layout))
        record["extension_start"].write(0)
        return record

    def __getitem__(self, path: str) -> Pointer:
        layout: Any = self.layout
        offset = 0
        for name in path.split("."):
            offset += getattr(layout, name).offset
            layout = next(field[1] for field in layout._fields_ if field[0] == name)
        return (self.start + offset).viewed_as("int32" if layout is c_int32 else "int64")

    def follow(self, path: str, layout: type[Structure]) -> "Record":
        """The struct that a field points to."""
        return Record(layout, self[path].read_pointer())
