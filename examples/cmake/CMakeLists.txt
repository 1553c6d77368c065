# cmake -S examples/cmake -B build -DCMAKE_CUDA_COMPILER=$(which kerntrace-nvcc)
# cmake --build build && kerntrace run build/smooth
#
# Add -DCMAKE_CUDA_FLAGS=--auto to trace its waits too. Plain nvcc needs -I for kerntrace.cuh.
cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "")
project(smooth LANGUAGES CXX CUDA)

add_library(smoothing SHARED smooth.cu)
add_executable(smooth main.cu)
target_link_libraries(smooth PRIVATE smoothing)
