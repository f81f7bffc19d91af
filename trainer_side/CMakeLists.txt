weightsync_library(
  trainer_side
  report/update.cc
  model/call_header.cc model/global_model.cc model/relocations.cc
  model/model.cc model/pipeline_stages.cc model/replicas.cc
  model/shard_assignment.cc model/sharding.cc
  plan/capture_plan.cc plan/copy_region.cc plan/fp8_scales.cc plan/precision.cc
  plan/version_schema.cc
  capture/bucketed_capture.cc capture/chunked_gather.cc capture/cpu_capture.cc
  capture/copies.cc capture/cpu_delta.cc capture/cpu_tasks.cc
  capture/digest_reducer.cc capture/dora_norms.cc capture/full_tensors.cc capture/gpu_capture.cc
  capture/gpu_delta.cc capture/lora_batch.cc capture/lora_merger.cc capture/passes.cc
  capture/region_writer.cc capture/snapshot_capture.cc
  gathered/delivery.cc gathered/stock/checksums.cc gathered/stock/compatibility.cc
  gathered/stock/engines.cc gathered/stock/handoff_dir.cc gathered/stock/nccl_broadcast.cc
  gathered/stock/nccl_peer.cc gathered/stock/server.cc gathered/stock/sglang.cc
  gathered/stock/sglang_drain.cc
  gathered/stock/vllm.cc gathered/tensor_stream.cc
  checkpoint/checkpoint_dir.cc checkpoint/folder_lock.cc checkpoint/hardlinks.cc
  checkpoint/hf_export.cc checkpoint/resume_files.cc checkpoint/retention.cc checkpoint/saver.cc
  checkpoint/schedule.cc checkpoint/shard_writer.cc checkpoint/training_run.cc checkpoint/writer.cc
  store/anchor.cc store/delta_part.cc store/exchange.cc store/store_consumer.cc
  store/version_writer.cc
  delivery_queue.cc engine_discovery.cc fleet_consumer.cc pending_jobs.cc publisher.cc
  version_capturer.cc)
target_link_libraries(weightsync_trainer_side PUBLIC weightsync_sync)
weightsync_unite(weightsync_trainer_side)
