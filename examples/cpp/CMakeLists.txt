cmake_minimum_required(VERSION 3.24)
project(engine LANGUAGES CXX)

find_package(weightsync REQUIRED)
add_executable(engine engine.cc)
target_link_libraries(engine PRIVATE weightsync::weightsync)
