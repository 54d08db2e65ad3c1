"""Tensors on a GPU, on the stand-in. torch cannot hold its memory, so another framework is played by `OnGpu`."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import depute
import numpy as np
import pytest
from depute._gpu import GpuKernel

HEADER = "%x = input : f32[2, 3]  %y = input : f32[2, 3]  %a = aten.mul.Tensor(%x, %y)"


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL(os.environ["DEPUTE_CUDA_PATH"].split(":")[0] + "/libcuda.so.1")
        self.library.standin_count.restype = ctypes.c_long
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 1)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0

    def traffic(self):
        return np.array([self.library.standin_count(name) for name in (b"bytes up", b"bytes down", b"cuMemAlloc")])

    def download(self, tensor):
        capsule, array = tensor.__dlpack__(), np.empty((2, 3), np.float32)
        self.call("cuMemcpyDtoHAsync_v2", ctypes.c_void_p(array.ctypes.data), head(capsule)[0], 24, self.stream)
        return array


def head(capsule):
    """A DLPack tensor's address, and its kind of device with the index."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    start = pointer(capsule, b"dltensor")
    return ctypes.c_uint64.from_address(start), (ctypes.c_int32 * 2).from_address(start + 8)


class OnGpu:
    """Its upload is only queued, on a stream of the caller's."""

    def __init__(self, driver, array, device=0):
        self.array, self.device, self.address = array, device, ctypes.c_uint64()
        driver.call("cuMemAlloc_v2", ctypes.byref(self.address), array.nbytes)
        driver.call(
            "cuMemcpyHtoDAsync_v2", self.address, ctypes.c_void_p(array.ctypes.data), array.nbytes, driver.stream
        )

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        address, device = head(capsule)
        address.value, device[:] = self.address.value, self.__dlpack_device__()
        return capsule


class Copy(GpuKernel):
    def __call__(self, args):
        def run(inputs, outputs):
            capsules = [own.__dlpack__() for own in (outputs[0], inputs[0])]
            self.function.call("cuMemcpyDtoDAsync_v2", *(head(own)[0] for own in capsules), 24, self.function.stream)
            self.function.call("cuStreamSynchronize", self.function.stream)

        return run


def scenarios():
    driver = Driver()
    depute._gpu.stream_of = lambda _: driver.stream.value
    x, y = np.arange(12, dtype=np.float32).reshape(2, 2, 3)

    # Nothing crosses to the host, a result can be an input, and a freed result's memory is used again.
    program = depute.to_backend(depute.parse(f"{HEADER}  %b = aten.neg.default(%a)  return (%b)"), "cuda")
    inputs = OnGpu(driver, x), OnGpu(driver, y)
    (first,) = program(*inputs)
    program(first, inputs[1])
    before = driver.traffic()
    (second,) = program(first, inputs[1])
    assert (driver.traffic() == before).all()
    assert (driver.download(first) == -x * y).all() and (driver.download(second) == x * y * y).all()
    assert (program(x, y)[0] == -x * y).all() and (driver.download(program(x, inputs[1])[0]) == -x * y).all()

    # What the host computes on is fetched, and what it makes stays there.
    text = f"{HEADER}  %b = aten.sub.Tensor(%a, %x)  return (%a, %b)"
    product, difference = depute.to_backend(depute.parse(text), "cuda:op=aten.mul", "cpu")(*inputs)
    assert (product == x * y).all() and (difference == x * y - x).all()

    # A kernel on the GPU, as a collective is.
    text = f'{HEADER}  %b = opaque "my.copy.default"("x" = %a) : f32[2, 3]  %c = aten.neg.default(%b)  return (%c)'
    with_kernel = depute.to_backend(depute.parse(text), "cuda", kernels={"my::copy": Copy(driver)})
    before = driver.traffic()
    (result,) = with_kernel(*inputs)
    assert (driver.traffic() == before)[:2].all() and (driver.download(result) == -x * y).all()

    elsewhere = OnGpu(driver, x, 1)
    assert program.session(device=1)(elsewhere, elsewhere)[0].__dlpack_device__() == (2, 1)
    for wrong, complaint in [(elsewhere, "on cuda:1"), (OnGpu(driver, x.T.copy().T), "not contiguous")]:
        with pytest.raises(depute.InputError, match=complaint):
            program(wrong, inputs[1])


@pytest.mark.skipif("DEPUTE_CUDA_TOOLKIT" not in os.environ, reason="DEPUTE_CUDA_TOOLKIT is not set")
def test_tensors_stay_on_the_gpu_and_follow_the_callers_stream(tmp_path):
    root = Path(__file__).parents[2]
    standin = root / "target/tmp/standin"
    subprocess.run([root / "tests/cuda/build", os.environ["DEPUTE_CUDA_TOOLKIT"], standin], check=True)
    # In a process of its own, where torch has not loaded the real libraries.
    settings = {"DEPUTE_CUDA_PATH": f"{standin}/driver:{standin}/nvrtc:{standin}/blas", "DEPUTE_CACHE_DIR": tmp_path}
    done = subprocess.run([sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    scenarios()
