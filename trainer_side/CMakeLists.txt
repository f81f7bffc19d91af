weightsync_library(
  trainer_side
  background.cc capture.cc checkpoint_writer.cc crew.cc deal.cc exchange.cc fleet.cc
  full_tensors.cc gpu_capture.cc group.cc handshake.cc merger.cc model.cc norms.cc publisher.cc
  roll_call.cc senders.cc shipping.cc snapshots.cc update.cc window.cc)
target_link_libraries(weightsync_trainer_side PUBLIC weightsync_sync)
