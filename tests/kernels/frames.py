"""Calls a kernel as XLA would, with a call frame and a thread pool of our own."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, addressof, c_int64, c_void_p

import numpy as np

from jaxcnn.kernels.compiler import frame, machine

_ERROR = 0xBAD0


class ThreadPool:
    """Its tasks wait until `drain`. An `eager` one runs them at once, and a `full` one refuses."""

    def __init__(self, threads=1, *, eager=False, full=False):
        self.waiting, self.scheduled, self.live_errors = [], 0, 0

        @CFUNCTYPE(c_void_p, POINTER(frame.NumThreadsArgs))
        def count(arguments):
            c_int64.from_address(arguments[0].num_threads).value = threads

        @CFUNCTYPE(c_void_p, POINTER(frame.ScheduleArgs))
        def schedule(arguments):
            self.scheduled += 1
            if full:
                self.live_errors += 1
                return _ERROR
            self.waiting.append((arguments[0].task, arguments[0].data))
            return self.drain() if eager else None

        @CFUNCTYPE(None, POINTER(frame.ErrorDestroyArgs))
        def destroy(arguments):
            self.live_errors -= arguments[0].error == _ERROR

        self._callbacks = {
            "XLA_FFI_ThreadPool_NumThreads": count,
            "XLA_FFI_ThreadPool_Schedule": schedule,
            "XLA_FFI_Error_Destroy": destroy,
        }
        self.api = frame.Api(**{n: ctypes.cast(f, c_void_p) for n, f in self._callbacks.items()})

    def drain(self):
        while self.waiting:
            task, data = self.waiting.pop()
            CFUNCTYPE(None, c_void_p)(task)(data)


def call(handler, sizes, operands, results, pool):
    """Run a handler on NumPy's arrays, where they lie."""
    alive = []

    def address(value):
        alive.append(value)
        return addressof(value)

    def pointers(records):
        return address((c_void_p * len(records))(*map(address, records)))

    def buffers(arrays):
        shapes = [address((c_int64 * array.ndim)(*array.shape)) for array in arrays]
        pairs = zip(arrays, shapes, strict=True)
        return pointers([frame.Buffer(data=a.ctypes.data, rank=a.ndim, dims=d) for a, d in pairs])

    table = frame.ArrayAttribute(size=len(sizes), data=sizes.ctypes.data)
    call_frame = frame.CallFrame(
        api=addressof(pool.api),
        args=frame.Args(size=len(operands), args=buffers(operands)),
        rets=frame.Rets(size=len(results), rets=buffers(results)),
        attrs=frame.Attrs(size=1, attrs=pointers([table])),
    )
    error = CFUNCTYPE(c_void_p, c_void_p)(machine.address_of(handler))(addressof(call_frame))
    assert error is None
    # XLA's frame is gone by the time that a late helper starts.
    ctypes.memset(addressof(call_frame), 0xFF, ctypes.sizeof(call_frame))


def run(caught, pool=None):
    """A launch's results for its made-up operands."""
    launch = caught.launch
    results = [np.zeros(like.shape, like.dtype) for like in launch.results]
    call(launch.handler, launch.sizes, caught.arrays(), results, pool or ThreadPool())
    return results[:-1]
