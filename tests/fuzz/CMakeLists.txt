# Without libFuzzer the fuzzers are not built, and their targets exist only for clang-tidy.
if(WEIGHTSYNC_FUZZ)
  foreach(library sync server_side trainer_side)
    target_compile_options(weightsync_${library} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
foreach(name control manifest store wire)
  add_executable(weightsync_fuzz_${name} EXCLUDE_FROM_ALL entry.cc ${name}.cc)
  target_link_libraries(weightsync_fuzz_${name} PRIVATE weightsync_trainer_side
                                                        weightsync_server_side weightsync_vendor)
  target_link_options(weightsync_fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
