weightsync_library(
  trainer_side
  background.cc capture.cc checkpoint_writer.cc crew.cc deal.cc exchange.cc fleet.cc form.cc
  full_tensors.cc gpu_capture.cc group.cc handshake.cc merger.cc model.cc norms.cc order.cc
  passes.cc patch.cc placer.cc publisher.cc roll_call.cc scales.cc senders.cc sharding.cc
  shipping.cc snapshots.cc stages.cc update.cc window.cc)
target_link_libraries(weightsync_trainer_side PUBLIC weightsync_sync)
