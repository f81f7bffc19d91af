# Compiles a target's files in batches. Most of a small file's compile time goes into the standard
# library and JSON headers, which a batch parses once. As a result, a target's files must not share
# a private name. -DCMAKE_UNITY_BUILD=OFF compiles them separately.
function(weightsync_unite target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 15)
  endif()
endfunction()
