"""Reading the frame that XLA passes to a custom call, as xla/ffi/api/c_api.h lays it out.

A handler declares its frame as a pointer to the element type of its buffers, so that one function
compiles for each precision.
"""

from typing import Any

from numba import types

from pullback.native.vector import internal, intrinsic

_API_VERSION = (0, 3)
_METADATA_REQUEST = 1

# Positions in 64-bit words.
_EXTENSION, _ARGUMENT_COUNT, _ARGUMENTS, _RESULTS = 1, 7, 9, 14  # of XLA_FFI_CallFrame
_TYPE, _METADATA = 1, 3  # of XLA_FFI_Metadata_Extension
_VERSION, _TRAITS = 3, 4  # of XLA_FFI_Metadata
_DATA, _RANK, _DIMENSIONS = 3, 4, 5  # of XLA_FFI_Buffer


@intrinsic
def words(_: Any, address: Any) -> Any:
    """An address or a pointer, as a pointer to int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cast = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return cast(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int64)(address), emit


@intrinsic
def _like(_: Any, pointer: Any, address: Any) -> Any:
    return pointer(pointer, address), lambda _, b, __, a: b.inttoptr(a[1], a[0].type)


@intrinsic
def _integers(_: Any, address: Any) -> Any:
    pointer = types.CPointer(types.int32)
    return pointer(address), lambda c, b, _, a: b.inttoptr(a[0], c.get_value_type(pointer))


@internal
def only_asks_version(frame: Any) -> bool:
    """XLA calls a handler once, without buffers, to learn which layout it expects. Answer that."""
    extension = words(frame)[_EXTENSION]
    if extension == 0 or words(extension)[_TYPE] & 0xFFFFFFFF != _METADATA_REQUEST:
        return False
    metadata = words(words(extension)[_METADATA])
    metadata[_VERSION] = _API_VERSION[0] | _API_VERSION[1] << 32
    metadata[_TRAITS] = 0
    return True


@internal
def argument_count(frame: Any) -> int:
    return words(frame)[_ARGUMENT_COUNT]  # type: ignore[no-any-return]


@internal
def argument(frame: Any, index: int) -> Any:
    return _like(frame, words(words(words(frame)[_ARGUMENTS])[index])[_DATA])


@internal
def result(frame: Any, index: int) -> Any:
    return _like(frame, words(words(words(frame)[_RESULTS])[index])[_DATA])


@internal
def dimensions(frame: Any, index: int) -> Any:
    """A pointer to the shape of an argument."""
    return words(words(words(words(frame)[_ARGUMENTS])[index])[_DIMENSIONS])


@internal
def element_count(frame: Any, index: int) -> int:
    """Of an argument."""
    count = 1
    for axis in range(words(words(words(frame)[_ARGUMENTS])[index])[_RANK]):
        count *= dimensions(frame, index)[axis]
    return count


@internal
def result_size(frame: Any, index: int) -> int:
    buffer, size = words(words(words(frame)[_RESULTS])[index]), 1
    for axis in range(buffer[_RANK]):
        size *= words(buffer[_DIMENSIONS])[axis]
    return size


@internal
def table(frame: Any, index: int) -> Any:
    """A pointer to an argument that is a vector of int32, whatever the handler's precision."""
    return _integers(words(words(words(frame)[_ARGUMENTS])[index])[_DATA])
