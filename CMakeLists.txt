cmake_minimum_required(VERSION 3.24)
project(weightsync VERSION 0.1.0 LANGUAGES CXX)

set(WEIGHTSYNC_TESTS OFF CACHE STRING "Build the C++ tests: ON, OFF, or GPU for those that need one")
option(WEIGHTSYNC_WERROR "Treat warnings as errors" OFF)
option(WEIGHTSYNC_FUZZ "Instrument the libraries for libFuzzer" OFF)
option(WEIGHTSYNC_PYTHON "Build the Python module" OFF)
option(WEIGHTSYNC_CPP "Build the C++ API, with its LibTorch part if LibTorch is found" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Hide our symbols, because torch has its own copies of some of our dependencies.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/unity.cmake)

add_library(weightsync_options INTERFACE)
target_include_directories(weightsync_options INTERFACE ${PROJECT_SOURCE_DIR}
                                                        ${PROJECT_SOURCE_DIR}/include)
target_compile_options(
  weightsync_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${WEIGHTSYNC_WERROR}>>:-Werror>)

function(weightsync_library name)
  add_library(weightsync_${name} STATIC ${ARGN})
  target_link_libraries(weightsync_${name} PUBLIC weightsync_options)
endfunction()

add_subdirectory(kernels)
add_subdirectory(sync)
add_subdirectory(trainer_side)
add_subdirectory(server_side)
add_subdirectory(cli)
if(WEIGHTSYNC_CPP)
  include(cmake/libtorch.cmake)
  add_subdirectory(api)
endif()
if(WEIGHTSYNC_PYTHON)
  add_subdirectory(python)
endif()
if(WEIGHTSYNC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
