weightsync_library(server_side file_backed.cc gate.cc http_server.cc receiver.cc sessions.cc
                   staging.cc swapper.cc)
target_link_libraries(weightsync_server_side PUBLIC weightsync_sync PRIVATE httplib::httplib)
