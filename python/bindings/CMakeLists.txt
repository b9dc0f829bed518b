include(pybind11)
include(dlpack)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/cpp/src)
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
# This code converts arguments, and -O3 would only make it slower to compile.
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(_core PRIVATE shardstep)
# Keeps the static CUDA runtime apart from the one that torch or CuPy has loaded.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION shardstep COMPONENT python)
