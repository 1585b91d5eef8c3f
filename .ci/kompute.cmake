# Builds `kp` against the system's fmt and Vulkan headers, which it would otherwise download, and against the
# pybind11 of the environment named in VIRTUAL_ENV: one older than 2.12 misreads the arrays of NumPy 2.
# Name this file in CMAKE_TOOLCHAIN_FILE while pip installs `kp` into that environment.
foreach(option USE_BUILT_IN_VULKAN_HEADER USE_BUILT_IN_FMT USE_BUILT_IN_PYBIND11 INSTALL)
  set(KOMPUTE_OPT_${option} OFF CACHE BOOL "" FORCE)
endforeach()
set(KOMPUTE_OPT_DISABLE_VULKAN_VERSION_CHECK ON CACHE BOOL "" FORCE)
set(PYTHON_EXECUTABLE "$ENV{VIRTUAL_ENV}/bin/python" CACHE FILEPATH "" FORCE)

file(GLOB found "$ENV{VIRTUAL_ENV}/lib/python3*/site-packages/pybind11/share/cmake/pybind11")
if(NOT found)
  message(FATAL_ERROR "Activate a virtual environment that has tkc's `kompute` extra first")
endif()
set(pybind11_DIR "${found}" CACHE PATH "" FORCE)

# `kp` only forwards calls to the driver, so optimising it would only slow the build.
set(CMAKE_CXX_FLAGS_RELEASE "-DNDEBUG" CACHE STRING "" FORCE)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
