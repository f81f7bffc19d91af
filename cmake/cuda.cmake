# Sets WEIGHTSYNC_HAS_CUDA. CMAKE_CUDA_ARCHITECTURES, or CUDAARCHS in the environment, picks the cards.
option(WEIGHTSYNC_CUDA "Build the CUDA kernels, if nvcc is found" ON)
set(WEIGHTSYNC_HAS_CUDA OFF)
if(NOT WEIGHTSYNC_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.5 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "No nvcc 12.5 or later was found, so weightsync will refuse CUDA tensors")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # An entry with no suffix also has PTX, which the driver compiles for later cards.
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
endif()
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")  # CMake knows this flag only from 3.25.2
set(WEIGHTSYNC_HAS_CUDA ON)
