cmake_minimum_required(VERSION 3.16)
project(run_model C)
find_package(depute 0.1 REQUIRED)

add_executable(run_model run_model.c)
target_link_libraries(run_model PRIVATE depute::depute)

add_executable(run_model_static run_model.c)
target_link_libraries(run_model_static PRIVATE depute::static)
