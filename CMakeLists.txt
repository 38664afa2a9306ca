# setup.py drives this. Nothing here needs torch: the extension meets it at run time, through DLPack.
cmake_minimum_required(VERSION 3.24)
project(agron_kernels LANGUAGES CXX)

option(AGRON_CUDA "Build the accumulation buffer's CUDA kernel" OFF)
option(AGRON_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(AGRON_KERNELS_ONLY "Build just the CPU kernels, which need no Python (for cross-compiling)" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The kernels fuse multiply and add only where they say so, which keeps the bits independent of unrolling.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-strict-aliasing>")
if(AGRON_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options("$<$<LINK_LANGUAGE:CXX>:-fsanitize=address,undefined>")
endif()

add_library(kernels STATIC csrc/cpu/dispatch.cpp)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE AGRON_ISA=${name})
  # GCC interleaves independent dependency chains only if asked to, and the kernels' chains outlast the CPU's scheduler.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mtune=znver2)
  # GCC 12's own AVX-512 headers trip its uninitialised-value warnings.
  add_instruction_set(avx512 -mavx512f -mfma -mf16c -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

if(AGRON_KERNELS_ONLY)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS
  csrc/accumulation_buffer.cpp csrc/bindings.cpp csrc/containers.cpp csrc/finish.cpp csrc/list_ops.cpp csrc/pair_ops.cpp
  csrc/row_ops.cpp csrc/step_ops.cpp csrc/tensor.cpp csrc/tensor_table.cpp csrc/torch_api.cpp)
# As one translation unit, the checks of a tensor are inlined into the scan, and pybind11 is parsed only once.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_C PRIVATE kernels ${CMAKE_DL_LIBS})
install(TARGETS _C DESTINATION .)

# On macOS a second copy of libomp beside torch's aborts the process, so the kernels stay on one thread there.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
else()
  target_compile_options(_C PRIVATE -Wno-unknown-pragmas)
endif()

if(AGRON_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    include(csrc/cuda/architectures.cmake)
    find_program(CMAKE_CUDA_COMPILER nvcc REQUIRED)  # setup.py has usually set it
    agron_cuda_architectures("${CMAKE_CUDA_COMPILER}" CMAKE_CUDA_ARCHITECTURES)
  endif()
  enable_language(CUDA)
  add_library(agron_cuda MODULE csrc/cuda/accumulate.cu)
  set_target_properties(agron_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(agron_cuda PRIVATE --threads=0)  # compiles the architectures in parallel
  install(TARGETS agron_cuda DESTINATION .)
endif()
