weightsync_library(
  server_side
  memory/file_backed.cc memory/gpu_ops.cc memory/h2d_copier.cc memory/overlap.cc
  memory/shard_layout.cc
  staging/as_edits.cc staging/edits.cc staging/gpu.cc staging/gpu_edits.cc staging/host.cc
  staging/host_edits.cc staging/received_ranges.cc staging/shared_check.cc staging/staging.cc
  fan_out/chunk_queue.cc fan_out/forwarding_sink.cc fan_out/peer_links.cc fan_out/peer_sender.cc
  fan_out/served_chunks.cc
  swap/flip_swap.cc swap/gate.cc swap/in_place_swap.cc swap/loader_swap.cc swap/sessions.cc
  swap/slots.cc swap/swap_strategy.cc swap/swapper.cc
  http/connections.cc http/exchange.cc http/listen_policy.cc http/metrics.cc http/server.cc
  worker/peer_export.cc worker/probes.cc worker/worker.cc
  coordinator/coordinator.cc coordinator/coordinator_rollback.cc coordinator/coordinator_updates.cc
  coordinator/coordinator_peers.cc coordinator/history.cc coordinator/rendezvous.cc coordinator/watch_lease.cc
  coordinator/engine_layout.cc coordinator/worker_group.cc
  follow/store_follower.cc follow/store_update.cc
  receiver.cc)
target_link_libraries(weightsync_server_side PUBLIC weightsync_sync PRIVATE httplib::httplib)
weightsync_unite(weightsync_server_side)
