weightsync_library(
  sync
  address.cc checkpoint_folder.cc control.cc file.cc json.cc manifest.cc mapping.cc names.cc plan.cc
  safetensors.cc socket.cc tensor_view.cc
  transport/shm.cc transport/stream.cc transport/tcp.cc transport/transport.cc)
target_link_libraries(weightsync_sync PUBLIC weightsync_kernels nlohmann_json::nlohmann_json
                      PRIVATE httplib::httplib)
