function(weightsync_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE weightsync_options)
endfunction()

# These tests run on the fake GPU (support/stand_in/), and again on real GPUs.
add_library(
  weightsync_device_tests OBJECT support/main.cc server_side/receiver_test.cc sync/transport/remote_rank.cc
                               sync/transport/transport_test.cc trainer_side/capture/bucketed_capture_test.cc
                               server_side/staging/gpu_edits_test.cc trainer_side/delta_test.cc
                               trainer_side/plan/version_schema_test.cc trainer_side/capture/gpu_delta_test.cc
                               trainer_side/gpu_publisher_test.cc trainer_side/workers_test.cc
                               trainer_side/loaders_test.cc trainer_side/staging_place_test.cc
                               trainer_side/store/store_test.cc trainer_side/fan_out_test.cc)
target_link_libraries(weightsync_device_tests PUBLIC weightsync_trainer_side weightsync_server_side
                                                   GTest::gtest)
weightsync_unite(weightsync_device_tests)

if(WEIGHTSYNC_HAS_CUDA)
  weightsync_test(weightsync_gpu_tests support/real_gpus.cc)
  target_link_libraries(weightsync_gpu_tests PRIVATE weightsync_device_tests weightsync_vendor
                                                     CUDA::cudart_static)
  weightsync_test(weightsync_gpu_kernel_tests kernels/cuda_test.cc kernels/rig_on_gpu.cc)
  target_link_libraries(weightsync_gpu_kernel_tests PRIVATE weightsync_kernels
                                                            weightsync_cuda_kernels GTest::gtest_main)
endif()
if(TARGET weightsync::libtorch)
  add_subdirectory(api)
endif()
if(WEIGHTSYNC_TESTS STREQUAL "GPU")
  return()
endif()

add_library(weightsync_stand_in OBJECT support/stand_in/memory.cc support/stand_in/nccl.cc support/stand_in/streams.cc
                                       support/stand_in/rdma_host.cc support/stand_in/work.cc)
target_link_libraries(weightsync_stand_in PUBLIC weightsync_trainer_side weightsync_server_side)
execute_process(COMMAND python3 -c "import sysconfig; print(sysconfig.get_path('platlib'), end='')"
                OUTPUT_VARIABLE package_folder)
target_compile_definitions(weightsync_stand_in PRIVATE PACKAGE_FOLDER="${package_folder}")
weightsync_unite(weightsync_stand_in)

weightsync_test(
  weightsync_tests
  kernels/delta_test.cc kernels/kept_threads_test.cc kernels/kernels_test.cc
  server_side/staging/shared_check_test.cc sync/collective/socket_group_test.cc
  sync/base/deadline_test.cc sync/base/host_memory_test.cc sync/base/json_test.cc
  trainer_side/nearest_replica_test.cc
  sync/transport/frame_stream_test.cc trainer_side/checkpoint/shard_writer_test.cc
  trainer_side/model/global_model_test.cc trainer_side/model/relocations_test.cc
  server_side/memory/shard_layout_test.cc server_side/swap/gate_test.cc server_side/worker/worker_test.cc
  sync/net/address_test.cc sync/tensor/region_map_test.cc sync/model/names_test.cc sync/transport/nccl_test.cc sync/model/name_match_test.cc
  sync/model/model_config_test.cc sync/checkpoint/safetensors_test.cc
  server_side/coordinator/watch_lease_test.cc server_side/http/exchange_test.cc
  server_side/http/connections_test.cc sync/net/socket_test.cc sync/net/tls_test.cc sync/protocol/messages_test.cc
  trainer_side/capture/capture_test.cc sync/delivery/catch_up_policy_test.cc
  trainer_side/checkpoint/policy_test.cc trainer_side/checkpoint/saves_test.cc
  sync/transport/rdma_test.cc trainer_side/rdma_choice_test.cc sync/delivery/chains_test.cc
  sync/delivery/quorum_test.cc sync/protocol/version_order_test.cc
  sync/transport/many_workers_test.cc trainer_side/nccl_order_test.cc
  trainer_side/fleet_test.cc trainer_side/decisions_test.cc trainer_side/gpu_faults_test.cc trainer_side/gathered/stock_test.cc)
target_link_libraries(weightsync_tests PRIVATE weightsync_device_tests weightsync_stand_in OpenSSL::SSL)
weightsync_unite(weightsync_tests)
add_test(NAME weightsync_tests COMMAND weightsync_tests)

weightsync_test(weightsync_chaos_peer chaos/peer.cc)
target_link_libraries(weightsync_chaos_peer PRIVATE weightsync_stand_in)
add_library(weightsync_crash_at MODULE chaos/crash_at.cc)
target_link_libraries(weightsync_crash_at PRIVATE ${CMAKE_DL_LIBS})
weightsync_test(weightsync_plan_bench ${PROJECT_SOURCE_DIR}/bench/plan_scale.cc)
target_link_libraries(weightsync_plan_bench PRIVATE weightsync_trainer_side weightsync_vendor)
weightsync_test(weightsync_scale_bench ${PROJECT_SOURCE_DIR}/bench/process_costs.cc
                ${PROJECT_SOURCE_DIR}/bench/simulation.cc)
target_link_libraries(weightsync_scale_bench PRIVATE weightsync_trainer_side weightsync_server_side
                                                     weightsync_vendor)
target_link_options(weightsync_scale_bench PRIVATE LINKER:--wrap=sendmsg,--wrap=recv)
add_subdirectory(fuzz)

# Tests the CUDA kernels' code on the CPU.
weightsync_test(weightsync_tile_tests kernels/cuda_test.cc kernels/rig_on_host.cc)
target_link_libraries(weightsync_tile_tests PRIVATE weightsync_kernels GTest::gtest_main)
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
target_compile_options(weightsync_tile_tests PRIVATE ${sanitizers} -O1 -D_GLIBCXX_ASSERTIONS)
target_link_options(weightsync_tile_tests PRIVATE ${sanitizers})
add_test(NAME weightsync_tile_tests COMMAND weightsync_tile_tests)

# A kernel reads memory as whichever type moves it fastest.
set_source_files_properties(support/stand_in/work.cc kernels/rig_on_host.cc
                            PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
