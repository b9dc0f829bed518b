include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
if(SHARDSTEP_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "no_cuda\\.cpp$")
endif()

add_library(shardstep STATIC ${sources})
compile_by_folder(shardstep)
add_library(shardstep::shardstep ALIAS shardstep)
target_compile_features(shardstep PUBLIC cxx_std_20)
target_include_directories(shardstep PRIVATE src
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(shardstep PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(src/base/build_info.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDSTEP_VERSION="${PROJECT_VERSION}")
# Without contraction every vector width rounds alike. The other two flags let loops vectorise.
target_compile_options(shardstep PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/shardstep)
configure_package_config_file(shardstepConfig.cmake.in shardstepConfig.cmake INSTALL_DESTINATION ${package})
write_basic_package_version_file(shardstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS shardstep EXPORT shardstepTargets ARCHIVE COMPONENT cpp)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT cpp)
install(EXPORT shardstepTargets NAMESPACE shardstep:: DESTINATION ${package} COMPONENT cpp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/shardstepConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/shardstepConfigVersion.cmake
        DESTINATION ${package} COMPONENT cpp)
