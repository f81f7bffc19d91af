weightsync_library(
  server_side
  arrivals.cc card.cc file_backed.cc gate.cc http_server.cc intake.cc receiver.cc sessions.cc
  slots.cc staging.cc staging_on_host.cc staging_with_gpu.cc swapper.cc)
target_link_libraries(weightsync_server_side PUBLIC weightsync_sync PRIVATE httplib::httplib)
