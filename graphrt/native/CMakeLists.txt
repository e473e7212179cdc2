# One source, built as a module for each instruction set. Without a C++20 compiler nothing is built, and the package
# installs as pure Python.
cmake_minimum_required(VERSION 3.24)
project(graphrt LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No C++ compiler was found, so graphrt is installed without its native kernels.")
  return()
endif()
enable_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module NumPy)
if(NOT Python_FOUND OR NOT "cxx_std_20" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  message(WARNING "C++20 or Python's headers are missing, so graphrt is installed without its native kernels.")
  return()
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
set(CMAKE_CXX_STANDARD 20)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(usual_builds avx512 avx2 baseline)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(usual_builds neon)
else()
  set(usual_builds baseline)
endif()
set(GRAPHRT_BUILDS "${usual_builds}" CACHE STRING "The instruction sets to build for")
set(GRAPHRT_FLAGS "" CACHE STRING "More flags for compiling and linking, such as a sanitizer's")

set(flags_avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512)
set(flags_wide ${flags_avx2} -DGRAPHRT_WIDE -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS base/*.cc kernels/*.cc python/*.cc)
list(FILTER sources EXCLUDE REGEX "probe.cc$")

# The handlers for XLA need one header, from the folder that `jax.ffi.include_dir()` names.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(*jaxlib.__path__)" OUTPUT_VARIABLE jaxlib
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${jaxlib}/include/xla/ffi/api/c_api.h")
  file(GLOB handlers CONFIGURE_DEPENDS xla/*.cc)
  list(APPEND sources ${handlers})
  set_source_files_properties(${handlers} PROPERTIES COMPILE_OPTIONS "-isystem${jaxlib}/include")
  set_source_files_properties(python/module.cc PROPERTIES COMPILE_DEFINITIONS GRAPHRT_XLA)
else()
  message(WARNING "jaxlib's headers are missing, so compiled programs will not use the native kernels.")
endif()

foreach(build IN LISTS GRAPHRT_BUILDS)
  nanobind_add_module(_${build} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN graphrt ${sources})
  target_include_directories(_${build} PRIVATE .)
  target_include_directories(_${build} SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
  target_compile_definitions(_${build} PRIVATE GRAPHRT_MODULE=_${build})
  target_compile_options(_${build} PRIVATE -O2 -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
                         -ftree-vectorize ${flags_${build}} ${GRAPHRT_FLAGS})
  target_link_options(_${build} PRIVATE -pthread ${GRAPHRT_FLAGS})
  install(TARGETS _${build} LIBRARY DESTINATION graphrt/native)
endforeach()

Python_add_library(_probe MODULE WITH_SOABI python/probe.cc)
install(TARGETS _probe LIBRARY DESTINATION graphrt/native)
