# libllama and ggml alone, for this processor. LLAMA_SOURCE names llama.cpp's tree.
cmake_minimum_required(VERSION 3.18)
project(peer C CXX)

set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_NATIVE ON CACHE BOOL "")
set(GGML_METAL OFF CACHE BOOL "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
add_subdirectory(${LLAMA_SOURCE} llama EXCLUDE_FROM_ALL)

# Optimising all of it takes many minutes. Whatever runs at every token of a 16-bit model keeps Release's -O3.
# The cold sources load files, handle quantised weights, or describe a graph, which most steps reuse.
file(GLOB cold ${LLAMA_SOURCE}/src/*.cpp)
list(FILTER cold EXCLUDE REGEX "/llama-(batch|context|graph|hparams|kv-cache|kv-cache-iswa|sampler)\\.cpp$")
foreach(number RANGE 15)  # The models, which llama.cpp compiles in batches.
  list(APPEND cold ${CMAKE_BINARY_DIR}/llama/src/CMakeFiles/llama.dir/Unity/unity_${number}_cxx.cxx)
endforeach()
foreach(name gguf.cpp ggml-opt.cpp ggml-quants.c ggml-cpu/repack.cpp ggml-cpu/arch/x86/repack.cpp)
  list(APPEND cold ${LLAMA_SOURCE}/ggml/src/${name})
endforeach()
set_source_files_properties(${cold} TARGET_DIRECTORY llama ggml-cpu PROPERTIES COMPILE_OPTIONS -O1)
