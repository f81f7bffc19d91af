add_executable(
  weightsync_tests
  kernels/kernels_test.cc
  server_side/gate_test.cc server_side/receiver_test.cc
  sync/address_test.cc sync/names_test.cc sync/plan_test.cc sync/safetensors_test.cc
  sync/transport_test.cc
  trainer_side/capture_test.cc trainer_side/checkpoint_writer_test.cc)
target_link_libraries(weightsync_tests PRIVATE weightsync_trainer_side weightsync_server_side
                                               GTest::gtest_main)
add_test(NAME weightsync_tests COMMAND weightsync_tests)
