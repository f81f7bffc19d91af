weightsync_library(
  sync
  address.cc checkpoint_folder.cc control.cc conversions.cc cut.cc disk.cc engine_control.cc file.cc
  foreign.cc http.cc integrity.cc interrupt.cc json.cc layout.cc load_rules.cc loaded_tensors.cc log.cc
  manifest.cc mapping.cc names.cc
  config_settings.cc credentials.cc model_config.cc version_order.cc
  plan.cc record.cc run_folder.cc safetensors.cc sha256.cc snapshot_reader.cc socket.cc tensor_view.cc
  token.cc gpu/memory.cc gpu/stream.cc gpu/tallies.cc
  transport/cuda_ipc.cc transport/loans.cc transport/shm.cc transport/stream.cc transport/tcp.cc
  transport/transport.cc transport/nccl/communicator.cc transport/nccl/introduction.cc
  transport/nccl/nccl.cc transport/nccl/packing.cc transport/nccl/parcels.cc
  vllm_pause.cc engine_config.cc
  http_stream.cc listener.cc peer_user.cc)
if(OpenSSL_FOUND)
  target_sources(weightsync_sync PRIVATE tls.cc)
  target_link_libraries(weightsync_sync PRIVATE OpenSSL::SSL)
else()
  target_sources(weightsync_sync PRIVATE tls_not_built.cc)
endif()
target_link_libraries(weightsync_sync PUBLIC weightsync_kernels nlohmann_json::nlohmann_json
                      PRIVATE httplib::httplib spdlog::spdlog_header_only)
weightsync_unite(weightsync_sync)
# A Debian spdlog takes the system's fmt, which then need not be there at run time.
set_source_files_properties(log.cc PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY)

# The far side of the seams to CUDA and NCCL. Every program links it, or the tests' stand-in.
add_library(weightsync_vendor OBJECT gpu/nccl.cc)
target_link_libraries(weightsync_vendor PUBLIC weightsync_options weightsync_kernels ${CMAKE_DL_LIBS})
if(WEIGHTSYNC_HAS_CUDA)
  target_sources(weightsync_vendor PRIVATE gpu/driver.cc)
  target_link_libraries(weightsync_vendor PRIVATE weightsync_cuda_kernels)
else()
  target_sources(weightsync_vendor PRIVATE gpu/driver_not_built.cc)
endif()
