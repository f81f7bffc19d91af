# Most of a small file's time goes into the standard library and JSON, which a batch pays for once.
# So a target's files may not share a private name. -DCMAKE_UNITY_BUILD=OFF compiles them apart.
function(weightsync_unite target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 15)
  endif()
endfunction()
