"""Builds the pixel kernel. Without a C compiler the install goes on, and only `Augment` refuses."""

import os
from glob import glob

from setuptools import Extension, setup

NATIVE = "src/framefeed/pixels/native"
# Contracting a product and a sum would round differently on each processor.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wshadow"]
# A user's newer compiler may warn of more, which must not cost them the kernel.
is_required = bool(os.environ.get("FRAMEFEED_REQUIRE_KERNEL"))

kernel = Extension(
    "framefeed.pixels._kernel",
    sorted(glob(f"{NATIVE}/*.c")),
    depends=sorted(glob(f"{NATIVE}/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=FLAGS + ["-Wconversion", "-Werror"] * is_required,
    libraries=["m"],
    py_limited_api=True,
    optional=not is_required,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
