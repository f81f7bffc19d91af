add_executable(libtorch_trainer trainer.cc)
target_link_libraries(libtorch_trainer PRIVATE weightsync::libtorch weightsync_torch weightsync_gloo)

add_executable(libtorch_server server.cc)
target_link_libraries(libtorch_server PRIVATE weightsync::libtorch weightsync_torch httplib::httplib)
