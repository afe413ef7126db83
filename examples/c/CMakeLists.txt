# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(ccl_examples C CXX)

find_package(ccl-rs REQUIRED)
add_executable(gradients gradients.c)
target_link_libraries(gradients ccl-rs::ccl_rs)

find_package(oneCCL2 REQUIRED)
add_executable(oneccl_c oneccl.c)
target_link_libraries(oneccl_c oneCCL2)

find_package(oneCCL REQUIRED)
add_executable(oneccl_cpp oneccl.cpp)
target_link_libraries(oneccl_cpp oneCCL)
