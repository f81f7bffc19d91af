include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(weightsync_api OBJECT placed.cc receiver.cc)
target_link_libraries(weightsync_api PUBLIC weightsync_server_side)

# Each shared library contains the whole core, and exports only what include/ declares.
function(weightsync_shared name file)
  set(target weightsync_shared_${name})
  add_library(${target} SHARED ${ARGN})
  add_library(weightsync::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} OUTPUT_NAME ${file} SOVERSION
                                             ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_link_libraries(${target} PRIVATE weightsync_api weightsync_vendor)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  target_compile_features(${target} INTERFACE cxx_std_20)
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  install(TARGETS ${target} EXPORT weightsync ${component})
endfunction()

# A wheel leaves out the C++ libraries and headers.
set(component COMPONENT cpp)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()

weightsync_shared(weightsync weightsync)

if(TARGET weightsync_torch)
  weightsync_shared(libtorch weightsync_libtorch libtorch/describe.cc libtorch/group.cc
                    libtorch/publisher.cc libtorch/receiver.cc libtorch/walk.cc)
  target_link_libraries(weightsync_shared_libtorch PRIVATE weightsync_trainer_side weightsync_torch)
  weightsync_unite(weightsync_shared_libtorch)
  set_target_properties(weightsync_shared_libtorch PROPERTIES INSTALL_RPATH
                                                              ${WEIGHTSYNC_TORCH_LIBRARIES})
  if(WEIGHTSYNC_HAS_CUDA AND EXISTS ${WEIGHTSYNC_TORCH_LIBRARIES}/libc10_cuda.so)
    target_sources(weightsync_shared_libtorch PRIVATE libtorch/stream.cc)
    target_link_libraries(weightsync_shared_libtorch
                          PRIVATE ${WEIGHTSYNC_TORCH_LIBRARIES}/libc10_cuda.so CUDA::toolkit)
  else()
    target_sources(weightsync_shared_libtorch PRIVATE libtorch/stream_not_built.cc)
  endif()
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/weightsync)
write_basic_package_version_file(weightsync-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE ${component})
install(EXPORT weightsync NAMESPACE weightsync:: FILE weightsync-config.cmake DESTINATION ${package}
        ${component})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/weightsync-config-version.cmake DESTINATION ${package}
        ${component})
