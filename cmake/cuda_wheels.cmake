# Takes nvcc from NVIDIA's wheels, which pip installs for the build (see pyproject.toml). Sets
# WEIGHTSYNC_CUDA_WHEELS to their folder, and defines what FindCUDAToolkit would. That module does
# not know their layout.
set(WEIGHTSYNC_CUDA_WHEELS "")
if(NOT Python_EXECUTABLE)
  return()
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
  OUTPUT_VARIABLE folders ERROR_QUIET)
find_program(wheel_nvcc nvcc PATHS ${folders} PATH_SUFFIXES cu13/bin NO_DEFAULT_PATH NO_CACHE)
if(NOT wheel_nvcc)
  return()
endif()

# The user has not chosen this nvcc, so a host compiler that it rejects must not stop the install.
file(WRITE ${PROJECT_BINARY_DIR}/nvcc_check.cu "#include <cmath>\n__global__ void kernel() {}\n")
execute_process(
  COMMAND ${wheel_nvcc} -std=c++20 -ccbin ${CMAKE_CXX_COMPILER} -c nvcc_check.cu
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE complaint)
if(failed)
  message(WARNING "${wheel_nvcc} does not work with ${CMAKE_CXX_COMPILER}:\n${complaint}")
  return()
endif()

cmake_path(GET wheel_nvcc PARENT_PATH WEIGHTSYNC_CUDA_WHEELS)
cmake_path(GET WEIGHTSYNC_CUDA_WHEELS PARENT_PATH WEIGHTSYNC_CUDA_WHEELS)
set(CUDAToolkit_VERSION 13.0)
set(CMAKE_CUDA_COMPILER ${wheel_nvcc})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
# nvcc looks for its libraries in lib64, and the wheels have them in lib.
set(ENV{LIBRARY_PATH} "${WEIGHTSYNC_CUDA_WHEELS}/lib:$ENV{LIBRARY_PATH}")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

add_library(CUDA::toolkit INTERFACE IMPORTED)
target_include_directories(CUDA::toolkit INTERFACE ${WEIGHTSYNC_CUDA_WHEELS}/include)
add_library(CUDA::cudart_static STATIC IMPORTED)
set_target_properties(CUDA::cudart_static PROPERTIES IMPORTED_LOCATION
                                                     ${WEIGHTSYNC_CUDA_WHEELS}/lib/libcudart_static.a)
target_link_libraries(CUDA::cudart_static INTERFACE CUDA::toolkit Threads::Threads ${CMAKE_DL_LIBS} rt)
