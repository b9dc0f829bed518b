cmake_minimum_required(VERSION 3.28)
project(guarded_step LANGUAGES CXX)

find_package(shardstep REQUIRED)
add_executable(guarded_step guarded_step.cpp)
target_link_libraries(guarded_step PRIVATE shardstep::shardstep)
