add_executable(weightsync_libtorch_bench cpp_path.cc)
target_link_libraries(weightsync_libtorch_bench PRIVATE weightsync_options weightsync::libtorch
                                                        weightsync_torch weightsync_gloo)
