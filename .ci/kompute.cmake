# Builds `kp` against the system's fmt, pybind11 and Vulkan headers, which it would otherwise download.
# Name this file in CMAKE_TOOLCHAIN_FILE while pip installs it into the environment named in VIRTUAL_ENV.
foreach(option USE_BUILT_IN_VULKAN_HEADER USE_BUILT_IN_FMT USE_BUILT_IN_PYBIND11 INSTALL)
  set(KOMPUTE_OPT_${option} OFF CACHE BOOL "" FORCE)
endforeach()
set(KOMPUTE_OPT_DISABLE_VULKAN_VERSION_CHECK ON CACHE BOOL "" FORCE)
set(PYTHON_EXECUTABLE "$ENV{VIRTUAL_ENV}/bin/python" CACHE FILEPATH "" FORCE)
