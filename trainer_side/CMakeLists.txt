weightsync_library(
  trainer_side
  capture.cc checkpoint_writer.cc crew.cc deal.cc exchange.cc fleet.cc full_tensors.cc group.cc
  model.cc publisher.cc roll_call.cc snapshots.cc update.cc)
target_link_libraries(weightsync_trainer_side PUBLIC weightsync_sync)
