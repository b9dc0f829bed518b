include(cublas)
include(nccl)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
add_library(shardstep_cuda OBJECT ${sources})
compile_by_folder(shardstep_cuda)
set_target_properties(shardstep_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden)
target_include_directories(shardstep_cuda PRIVATE . ../cpp/include ../cpp/src)
target_include_directories(shardstep_cuda SYSTEM PRIVATE ${CUBLAS_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
target_link_libraries(shardstep_cuda PRIVATE CUDA::cudart_static)
string(REPLACE ";" ", " architectures "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(shardstep_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:SHARDSTEP_CUDA_ARCHITECTURES=\"${architectures}\">")
# Without contraction the vector and the strided path of a kernel round alike.
target_compile_options(shardstep_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xcompiler=-Wall,-Wextra>")

target_sources(shardstep PRIVATE $<TARGET_OBJECTS:shardstep_cuda>)
target_link_libraries(shardstep PRIVATE CUDA::cudart_static)
