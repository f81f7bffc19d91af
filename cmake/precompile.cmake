# Most of a small file's time goes into parsing these. ccache cannot cache what uses them so.
function(weightsync_precompile target)
  if(CMAKE_CXX_COMPILER_LAUNCHER)
    return()
  endif()
  target_precompile_headers(
    ${target} PRIVATE <algorithm> <chrono> <condition_variable> <deque> <filesystem> <functional>
    <future> <map> <memory> <ranges> <set> <sstream> <thread> <nlohmann/json.hpp> ${ARGN})
endfunction()
