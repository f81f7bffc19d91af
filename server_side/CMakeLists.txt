weightsync_library(
  server_side
  arrivals.cc card.cc connections.cc coverage.cc edits.cc exposure.cc file_backed.cc gate.cc
  gpu_edits.cc history.cc host_edits.cc http_exchange.cc http_server.cc
  intake.cc lead.cc lead_updates.cc lending.cc
  loading.cc metrics.cc muster.cc overlap.cc probes.cc receiver.cc sessions.cc slots.cc staging.cc
  staging_as_edits.cc staging_on_host.cc staging_with_gpu.cc swapper.cc team.cc worker.cc
  lead_rollback.cc watch_lease.cc)
target_link_libraries(weightsync_server_side PUBLIC weightsync_sync PRIVATE httplib::httplib)
weightsync_unite(weightsync_server_side)
