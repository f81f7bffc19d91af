weightsync_library(
  trainer_side
  background.cc buckets.cc capture.cc crew.cc deal.cc delta.cc exchange.cc
  feed.cc form.cc full_tensors.cc gpu_capture.cc gpu_delta.cc group.cc judge.cc merger.cc
  model.cc norms.cc order.cc passes.cc patch.cc placer.cc publisher.cc publisher_version.cc
  precision.cc replicas.cc
  roll_call.cc scales.cc sharding.cc snapshots.cc stages.cc turns.cc update.cc window.cc
  fleet/catch_up.cc fleet/catch_up_policy.cc fleet/courier.cc fleet/dispatch.cc fleet/division.cc fleet/engine_list.cc
  fleet/fleet.cc fleet/handshake.cc fleet/load.cc fleet/lookout.cc fleet/quorum.cc fleet/senders.cc
  fleet/shipping.cc
  checkpoints/export.cc checkpoints/folder_lock.cc checkpoints/keeper.cc checkpoints/retention.cc
  checkpoints/saver.cc checkpoints/schedule.cc checkpoints/scribe.cc checkpoints/state_files.cc
  checkpoints/training_run.cc checkpoints/twins.cc checkpoints/writer.cc
  stock/audit.cc stock/broadcaster.cc stock/drop.cc stock/fit.cc stock/server.cc stock/sglang.cc
  stock/stock.cc stock/vllm.cc stock/nccl_peer.cc)
target_link_libraries(weightsync_trainer_side PUBLIC weightsync_sync)
weightsync_unite(weightsync_trainer_side)
