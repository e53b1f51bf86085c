# Read by CMake at each `project()` while llama-cpp-python builds.

# Only libllama is used, so skip the other targets.
# These are plain variables because the package forces its own values into CMake's cache.
set(LLAVA_BUILD OFF)
set(LLAMA_BUILD_COMMON OFF)

# These speed up the operations that still run in llama.cpp, such as MoE expert layers. They change only rounding.
if(PROJECT_NAME STREQUAL ggml AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # The kernels have high register pressure, and on x86 GCC schedules for it only with these flags.
  add_compile_options(-fschedule-insns -fsched-pressure -fprefetch-loop-arrays)
  add_compile_options(-fno-math-errno -fno-trapping-math -fno-semantic-interposition -fno-plt)
endif()
