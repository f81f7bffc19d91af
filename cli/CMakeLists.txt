add_executable(
  weightsync
  check_engine.cc check_machine.cc checkpoints.cc difference.cc doctor.cc forwarder.cc main.cc
  downloads.cc push.cc python_script.cc relay.cc rollback.cc source.cc status.cc stored_form.cc
  stores.cc verify.cc weights.cc follower.cc)
target_link_libraries(weightsync PRIVATE weightsync_trainer_side weightsync_server_side
                                         weightsync_vendor CLI11::CLI11)
weightsync_unite(weightsync)
target_compile_definitions(weightsync PRIVATE WEIGHTSYNC_VERSION="${PROJECT_VERSION}")
if(SKBUILD)
  install(TARGETS weightsync DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS weightsync)
endif()
