# Installs the build in BUILD, moves it, and builds and runs the C++ example against it.
set(work ${BUILD}/installed)
file(REMOVE_RECURSE ${work})
function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
  set(printed "${printed}" PARENT_SCOPE)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${work}/first)
file(RENAME ${work}/first ${work}/prefix)
run(${CMAKE_COMMAND} -S ${SOURCE}/examples/cpp -B ${work}/example -DCMAKE_PREFIX_PATH=${work}/prefix
    -DCMAKE_CXX_COMPILER=${COMPILER} "-DCMAKE_CXX_FLAGS=${FLAGS}" -DCUDAToolkit_ROOT=${TOOLKIT})
run(${CMAKE_COMMAND} --build ${work}/example)
run(${work}/example/guarded_step)
if(NOT printed STREQUAL "skip: none, clip 0.2, weight -0.1 0.1\nskip: nonfinite, clip 1, weight -0.1 0.1\n")
  message(FATAL_ERROR "The example printed:\n${printed}")
endif()
