# A module for each instruction set. Only kernels/ is compiled for each; the rest is compiled once, and shared. Without a
# C++20 compiler nothing is built, and the package installs as pure Python.
cmake_minimum_required(VERSION 3.24)
project(graphrt LANGUAGES NONE)

include(compiler.cmake)
if(NOT CMAKE_CXX_COMPILER)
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

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cc)
file(GLOB shared CONFIGURE_DEPENDS base/*.cc python/*.cc)
list(FILTER shared EXCLUDE REGEX "(probe|entry).cc$")

# The handlers for XLA need one header, from the folder that `jax.ffi.include_dir()` names.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(*jaxlib.__path__)" OUTPUT_VARIABLE jaxlib
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(EXISTS "${jaxlib}/include/xla/ffi/api/c_api.h")
  file(GLOB handlers CONFIGURE_DEPENDS xla/*.cc)
  list(APPEND shared ${handlers})
  set_source_files_properties(${handlers} PROPERTIES COMPILE_OPTIONS "-isystem${jaxlib}/include")
  set(with_xla GRAPHRT_XLA)
else()
  message(WARNING "jaxlib's headers are missing, so compiled programs will not use the native kernels.")
endif()

# Parsing the system's headers is most of a file's time, so that is done once for each set of flags.
set(standard_headers <algorithm> <array> <cmath> <cstring> <functional> <memory> <optional> <span> <string_view> <vector>)
if("avx2" IN_LIST usual_builds AND NOT "neon" IN_LIST GRAPHRT_BUILDS)
  set(vector_headers <immintrin.h>)
endif()

# On x86, GCC interleaves independent instructions only on request. `map_vectors` counts on that.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(kernels/elementwise.cc kernels/norm.cc kernels/int8_ending.cc kernels/attention.cc
                              kernels/attention_weights.cc kernels/attention_in_place.cc
                              PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
endif()

function(configure target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE .)
  target_compile_options(${target} PRIVATE -O2 -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
                         -ftree-vectorize -fno-stack-protector ${ARGN} ${GRAPHRT_FLAGS})
  target_link_options(${target} PRIVATE -pthread ${GRAPHRT_FLAGS})
endfunction()

foreach(build IN LISTS GRAPHRT_BUILDS)
  add_library(${build} OBJECT ${kernels})
  configure(${build} ${flags_${build}})
  target_precompile_headers(${build} PRIVATE ${standard_headers} ${vector_headers})

  nanobind_add_module(_${build} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN graphrt python/entry.cc)
  configure(_${build})
  target_compile_definitions(_${build} PRIVATE GRAPHRT_MODULE=_${build})
  target_link_libraries(_${build} PRIVATE ${build} shared)
  install(TARGETS _${build} LIBRARY DESTINATION graphrt/native)
endforeach()
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_library(shared OBJECT ${shared})
configure(shared)
target_include_directories(shared SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_definitions(shared PRIVATE GRAPHRT_SHARED NB_DOMAIN=graphrt ${with_xla})
target_link_libraries(shared PRIVATE nanobind-static)
target_precompile_headers(shared PRIVATE <nanobind/nanobind.h> ${standard_headers})

Python_add_library(_probe MODULE WITH_SOABI python/probe.cc base/system.cc)
configure(_probe)
install(TARGETS _probe LIBRARY DESTINATION graphrt/native)
