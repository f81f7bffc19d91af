# Makes the target weightsync_torch, if LibTorch is under CMAKE_PREFIX_PATH or WEIGHTSYNC_TORCH_ROOT.
# LibTorch's own CMake package is not used, as it overrides our CUDA flags and architectures.
set(WEIGHTSYNC_TORCH_ROOT "" CACHE PATH "LibTorch's folder, or that of the Python package torch")
if(WEIGHTSYNC_TORCH_ROOT)
  find_library(torch_cpu torch_cpu PATHS ${WEIGHTSYNC_TORCH_ROOT}/lib NO_DEFAULT_PATH NO_CACHE)
else()
  set(roots ${CMAKE_PREFIX_PATH} ${Torch_DIR})
  list(TRANSFORM roots REPLACE "/share/cmake(/Torch)?/?$" "")
  find_library(torch_cpu torch_cpu HINTS ${roots} PATH_SUFFIXES lib NO_CACHE)
endif()
cmake_path(GET torch_cpu PARENT_PATH WEIGHTSYNC_TORCH_LIBRARIES)
find_path(torch_headers ATen/ATen.h PATHS ${WEIGHTSYNC_TORCH_LIBRARIES}/../include
          ${WEIGHTSYNC_TORCH_LIBRARIES}/../../include NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_cpu OR NOT torch_headers)
  if(WEIGHTSYNC_TORCH_ROOT)
    message(FATAL_ERROR "There is no LibTorch in ${WEIGHTSYNC_TORCH_ROOT}")
  endif()
  message(STATUS "No LibTorch was found, so only the C++ API that needs none is built")
  return()
endif()

add_library(weightsync_torch INTERFACE IMPORTED)
target_include_directories(weightsync_torch INTERFACE ${torch_headers}
                                                      ${torch_headers}/torch/csrc/api/include)
target_link_libraries(weightsync_torch INTERFACE ${torch_cpu} ${WEIGHTSYNC_TORCH_LIBRARIES}/libc10.so)
# LibTorch finds its own dependencies as it is loaded.
target_link_options(weightsync_torch INTERFACE LINKER:--allow-shlib-undefined)

# A program that creates a ProcessGroupGloo needs Gloo headers that LibTorch does not ship.
find_path(gloo_headers gloo/rendezvous/store.h HINTS ${torch_headers} NO_CACHE)
if(gloo_headers)
  add_library(weightsync_gloo INTERFACE IMPORTED)
  target_include_directories(weightsync_gloo INTERFACE ${gloo_headers})
  target_compile_definitions(weightsync_gloo INTERFACE USE_C10D_GLOO)
endif()
