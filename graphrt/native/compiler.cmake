# Choose the C++ compiler: the system's, or else that of the `ziglang` package. GRAPHRT_ZIG_TARGET asks for the latter.
# Microsoft's has no vector extensions, so on Windows only one that CXX names counts.
include(CheckLanguage)
if(NOT GRAPHRT_ZIG_TARGET AND (NOT WIN32 OR DEFINED ENV{CXX}))
  check_language(CXX)
  if(CMAKE_CXX_COMPILER)
    return()
  endif()
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(*ziglang.__path__)" OUTPUT_VARIABLE ziglang
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_program(zig zig PATHS "${ziglang}" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
if(zig)
  set(CMAKE_CXX_COMPILER "${zig}" c++ -mcpu=baseline -g0)  # It would build for this very processor, with debug data.
  if(GRAPHRT_ZIG_TARGET)
    list(APPEND CMAKE_CXX_COMPILER -target ${GRAPHRT_ZIG_TARGET})
  endif()
  set(CMAKE_AR "${zig}")
  set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
  set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
