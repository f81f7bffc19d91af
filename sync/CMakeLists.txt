weightsync_library(
  sync
  base/base64.cc base/file.cc base/host_memory.cc base/interrupt.cc base/json.cc base/log.cc base/mapping.cc
  base/progress.cc base/random_key.cc base/sha256.cc
  tensor/layout.cc tensor/manifest.cc tensor/region_map.cc tensor/tensor_view.cc
  model/config_settings.cc model/conversions.cc model/load_rules.cc model/model_config.cc
  model/name_match.cc model/names.cc model/version_tensors.cc
  gpu/memory.cc gpu/stream.cc gpu/tensor_stats.cc gpu/usable_view.cc
  net/address.cc net/http_client.cc net/http_stream.cc net/listener.cc net/peer_user.cc
  net/socket.cc net/tls.cc net/token.cc
  checkpoint/disk.cc checkpoint/integrity.cc checkpoint/listing.cc checkpoint/loaded_tensors.cc
  checkpoint/metadata.cc checkpoint/reader.cc checkpoint/safetensors.cc
  protocol/control.cc protocol/credentials.cc protocol/messages.cc protocol/version_order.cc
  engines/engine_api.cc engines/engine_config.cc engines/engine_control.cc engines/vllm_pause.cc
  transport/cuda_ipc/cuda_ipc.cc transport/frame_stream.cc transport/framed.cc
  transport/mapped_snapshots.cc transport/mixed.cc
  transport/nccl/communicator.cc transport/nccl/members.cc transport/nccl/messages.cc
  transport/nccl/nccl.cc transport/nccl/packing.cc transport/nccl/receiver.cc
  transport/nccl/send_queue.cc transport/nccl/sender.cc
  transport/rdma/devices.cc transport/rdma/library.cc transport/rdma/nixl.cc transport/rdma/rdma.cc
  transport/rdma/read_plan.cc transport/rdma/receiver.cc transport/rdma/sender.cc transport/shm/shm.cc
  transport/snapshot_reader.cc transport/tcp/tcp.cc transport/transport.cc
  store/blocks.cc store/delta_blocks.cc store/download.cc store/folder_objects.cc store/format.cc
  store/objects.cc store/remote_objects.cc store/slice_reader.cc store/store.cc
  collective/group.cc collective/rank_tree.cc collective/socket_group.cc
  delivery/catch_up.cc delivery/catch_up_policy.cc delivery/delta_split.cc delivery/fleet.cc
  delivery/chains.cc delivery/fan_out.cc
  delivery/forecast.cc delivery/handshake.cc delivery/health_monitor.cc delivery/link_deadlines.cc
  delivery/payload.cc delivery/quorum.cc
  delivery/send_plan.cc delivery/senders.cc delivery/snapshot_pool.cc delivery/transaction.cc)
target_link_libraries(weightsync_sync PUBLIC weightsync_kernels nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS}
                      PRIVATE OpenSSL::SSL httplib::httplib spdlog::spdlog_header_only)
weightsync_unite(weightsync_sync)
# Debian's spdlog uses the system's fmt. Compiled header-only, fmt is not needed at run time.
set_source_files_properties(base/log.cc PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY)

# The code that calls CUDA, NCCL and NIXL. Every program links either this or the tests' fake GPU.
add_library(weightsync_vendor OBJECT gpu/nccl.cc transport/rdma/host.cc)
target_link_libraries(weightsync_vendor PUBLIC weightsync_options weightsync_kernels ${CMAKE_DL_LIBS})
if(WEIGHTSYNC_HAS_CUDA)
  target_sources(weightsync_vendor PRIVATE gpu/driver.cc)
  target_link_libraries(weightsync_vendor PRIVATE weightsync_cuda_kernels)
else()
  target_sources(weightsync_vendor PRIVATE gpu/driver_not_built.cc)
endif()
