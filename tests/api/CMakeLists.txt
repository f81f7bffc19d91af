# These tests link the shared library, as a user's program does.
weightsync_test(weightsync_libtorch_tests libtorch_test.cc)
target_link_libraries(weightsync_libtorch_tests PRIVATE weightsync::libtorch weightsync_torch
                                                        GTest::gtest_main)
weightsync_unite(weightsync_libtorch_tests)
# libtorch.so loads LibTorch's CUDA kernels. No symbol refers to it, so the linker would drop it.
target_link_libraries(weightsync_libtorch_tests PRIVATE -Wl,--push-state,--no-as-needed
                      ${WEIGHTSYNC_TORCH_LIBRARIES}/libtorch.so -Wl,--pop-state)
add_test(NAME weightsync_libtorch_tests COMMAND weightsync_libtorch_tests)
if(NOT TARGET weightsync_gloo)
  message(STATUS "Gloo's headers were not found, so the tests with c10d ranks are not built")
  return()
endif()
target_sources(weightsync_libtorch_tests PRIVATE c10d_test.cc)
target_link_libraries(weightsync_libtorch_tests PRIVATE weightsync_gloo)

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/libtorch ${PROJECT_BINARY_DIR}/examples/libtorch)
add_subdirectory(${PROJECT_SOURCE_DIR}/bench ${PROJECT_BINARY_DIR}/bench)
weightsync_test(weightsync_example_tests example_test.cc)
target_link_libraries(weightsync_example_tests PRIVATE httplib::httplib nlohmann_json::nlohmann_json
                                                       GTest::gtest_main)
target_compile_definitions(
  weightsync_example_tests PRIVATE COMMAND="$<TARGET_FILE:weightsync>"
  EXAMPLE_SERVER="$<TARGET_FILE:libtorch_server>" EXAMPLE_TRAINER="$<TARGET_FILE:libtorch_trainer>")
add_dependencies(weightsync_example_tests weightsync libtorch_server libtorch_trainer)
add_test(NAME weightsync_example_tests COMMAND weightsync_example_tests)
