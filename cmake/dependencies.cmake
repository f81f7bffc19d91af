# Installed packages come first; a pinned release is fetched for each one that is missing.
include(FetchContent)
find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)

function(weightsync_fetch name repository tag)
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                       GIT_SHALLOW ON)
  FetchContent_MakeAvailable(${name})
  set_property(DIRECTORY ${${name}_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
endfunction()

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  weightsync_fetch(highway google/highway 1.2.0)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endif()

find_package(nlohmann_json 3.11 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  weightsync_fetch(json nlohmann/json v3.11.3)
endif()

find_package(CLI11 2.1 CONFIG QUIET)
if(NOT CLI11_FOUND)
  weightsync_fetch(cli11 CLIUtils/CLI11 v2.4.2)
endif()

find_package(spdlog 1.10 CONFIG QUIET)
if(NOT spdlog_FOUND)
  weightsync_fetch(spdlog gabime/spdlog v1.15.3)
endif()

# Debian's cpp-httplib can be found only through pkg-config.
find_package(httplib CONFIG QUIET)
if(NOT httplib_FOUND AND PkgConfig_FOUND)
  pkg_check_modules(httplib QUIET IMPORTED_TARGET GLOBAL cpp-httplib>=0.11)
  if(httplib_FOUND)
    add_library(httplib::httplib ALIAS PkgConfig::httplib)
  endif()
endif()
if(NOT httplib_FOUND)
  foreach(part ZLIB BROTLI OPENSSL)
    set(HTTPLIB_USE_${part}_IF_AVAILABLE OFF CACHE BOOL "")
  endforeach()
  weightsync_fetch(httplib yhirose/cpp-httplib v0.18.7)
  # With `select`, the example's server and its test would fail from the 1,024th descriptor on.
  target_compile_definitions(httplib INTERFACE CPPHTTPLIB_USE_POLL)
endif()

# OpenSSL is never fetched, so that the system's security updates reach it.
find_package(OpenSSL 1.1.1 QUIET)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "weightsync needs OpenSSL's headers. Install libssl-dev or openssl-devel")
endif()

if(WEIGHTSYNC_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT GTest_FOUND)
    weightsync_fetch(googletest google/googletest v1.15.2)
  endif()
endif()
