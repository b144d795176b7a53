# A project that finds the installed library, as a user's would.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES C)
find_package(attnreal 0.1 REQUIRED)
add_executable(consumer test_api.c)
target_link_libraries(consumer attnreal::attnreal)
