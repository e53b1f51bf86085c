#!/bin/sh
# The slow step of both images: makes /opt/strictserve, with our pinned dependencies. It needs a C++ compiler.
set -eu
prefix=/opt/strictserve

# An image must not be tied to the machine that built it. So llama.cpp's kernels are built once for each family of
# processors, from plain x86-64 to AVX-512 and AMX, and at start-up it loads the best that the processor can run.
kernels=-DGGML_CPU_ALL_VARIANTS=ON
# Two of the Arm families need GCC 14. An older compiler builds one set, for Armv8.2 with dot products, which every Arm
# server and Apple processor has.
if [ "$(uname -m)" = aarch64 ] && ! c++ -march=armv9.2-a+sme -fsyntax-only -x c++ /dev/null 2>/dev/null; then
    kernels=-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16
fi
export CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON $kernels \
-DGGML_BACKEND_DIR=$prefix/lib/ggml -DCMAKE_PROJECT_INCLUDE=$PWD/scripts/llama.cmake"

python3 -m venv $prefix
$prefix/bin/pip install --no-cache-dir --no-binary llama-cpp-python --requirement requirements/runtime.txt
