include(googletest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(shardstep_tests ${sources})
target_include_directories(shardstep_tests PRIVATE ${PROJECT_SOURCE_DIR}/cpp/src)
if(SHARDSTEP_HAS_CUDA)
  target_sources(shardstep_tests PRIVATE cuda/errors_test.cpp)
  target_include_directories(shardstep_tests PRIVATE ${PROJECT_SOURCE_DIR}/cuda)
  target_link_libraries(shardstep_tests PRIVATE CUDA::cudart_static)
endif()
compile_by_folder(shardstep_tests)
target_link_libraries(shardstep_tests PRIVATE shardstep GTest::gtest_main)

# Where the libraries that are opened at run time lie, if they are not the system's.
set(folders ${CUDAToolkit_LIBRARY_DIR})
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('platlib'))"
    OUTPUT_VARIABLE site OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND folders ${site}/scipy_openblas32/lib)
endif()
if(CUBLAS_INCLUDE_DIR)
  list(APPEND folders ${CUBLAS_INCLUDE_DIR}/../lib)
endif()
set_target_properties(shardstep_tests PROPERTIES BUILD_RPATH "${folders}")

gtest_discover_tests(shardstep_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 120)

add_test(NAME TheInstalledPackageTakesAGuardedStep COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DCOMPILER=${CMAKE_CXX_COMPILER}
  "-DFLAGS=${CMAKE_CXX_FLAGS}" -DTOOLKIT=${CUDAToolkit_BIN_DIR}/.. -P ${CMAKE_CURRENT_SOURCE_DIR}/installed.cmake)
