# libattnreal: the Triton decode kernels, compiled ahead of time behind a C API.
# `pip install` never uses this file.
cmake_minimum_required(VERSION 3.24)
project(attnreal VERSION 0.1.0 LANGUAGES C)

include(CheckLanguage)
include(CMakePackageConfigHelpers)
include(CTest)
include(GNUInstallDirs)

# Only the build needs Python, with torch and Triton: an active environment's, or the clone's .venv.
if(NOT DEFINED Python3_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV}
   AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python3_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
set(Python3_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python3 3.12 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(COMMAND ${Python3_EXECUTABLE} -c "import torch, triton"
                RESULT_VARIABLE lacks_triton ERROR_QUIET)
if(lacks_triton)
  message(FATAL_ERROR "${Python3_EXECUTABLE} lacks torch or Triton: run `pip install .`, "
                      "or name another with -DPython3_EXECUTABLE=...")
endif()

set(ATTNREAL_HEAD_DIMS "64,80,96,128" CACHE STRING "The head dims to build kernels for")
set(generated ${PROJECT_BINARY_DIR}/generated)
set(python ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR} TRITON_INTERPRET=0
           ATTNREAL_HEAD_DIMS=${ATTNREAL_HEAD_DIMS} ${Python3_EXECUTABLE})
file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS attnreal_triton/ops/*.py)
list(APPEND python_sources attnreal_triton/layout.py attnreal_triton/reference.py
     kernels/translate.py)

set(kernel_sources)
foreach(architecture 80 90)
  add_custom_command(
    OUTPUT ${generated}/sm_${architecture}.c
    COMMAND ${python} ${PROJECT_SOURCE_DIR}/kernels/generate.py ${generated} ${architecture}
    DEPENDS kernels/generate.py ${python_sources} ${generated}/kernels.h
    COMMENT "Compiling the Triton kernels for sm_${architecture}")
  list(APPEND kernel_sources ${generated}/sm_${architecture}.c)
endforeach()
add_custom_command(
  OUTPUT ${generated}/kernels.h
  COMMAND ${python} ${PROJECT_SOURCE_DIR}/kernels/generate.py ${generated}
  DEPENDS kernels/generate.py ${python_sources}
  COMMENT "Writing the launch settings")

add_library(attnreal SHARED kernels/attnreal.c kernels/driver.c ${generated}/kernels.h ${kernel_sources})
add_library(attnreal::attnreal ALIAS attnreal)
target_include_directories(attnreal
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${generated} kernels)
target_link_libraries(attnreal PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(attnreal PRIVATE -O2 -Wall -Wextra)
set_target_properties(attnreal PROPERTIES
  C_STANDARD 11 C_VISIBILITY_PRESET hidden VERSION ${PROJECT_VERSION} SOVERSION 0)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/attnreal)
install(TARGETS attnreal EXPORT attnreal)
install(FILES kernels/include/attnreal.h TYPE INCLUDE)
install(EXPORT attnreal NAMESPACE attnreal:: FILE attnrealConfig.cmake DESTINATION ${package})
write_basic_package_version_file(attnrealConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnrealConfigVersion.cmake DESTINATION ${package})

if(BUILD_TESTING)
  add_executable(test_api kernels/tests/test_api.c)
  target_link_libraries(test_api attnreal)
  string(REGEX MATCH "[0-9]+" first_head_dim ${ATTNREAL_HEAD_DIMS})
  target_compile_definitions(test_api PRIVATE HEAD_DIM=${first_head_dim})
  add_test(NAME arguments COMMAND test_api arguments)
  add_test(NAME no_driver COMMAND test_api no_driver)
  set_tests_properties(no_driver PROPERTIES SKIP_RETURN_CODE 77)

  add_test(NAME symbols COMMAND sh -c
    "test \"$(nm -D --defined-only \"$0\" | cut -d' ' -f3 | xargs)\" = 'attnreal_decode attnreal_last_error attnreal_status_name attnreal_workspace_bytes'"
    $<TARGET_FILE:attnreal>)
  add_test(NAME launches_match_python
    COMMAND ${python} -m tests.ops.fake_gpu $<TARGET_FILE:attnreal>)
  set_tests_properties(launches_match_python PROPERTIES SKIP_RETURN_CODE 77)
  add_test(NAME installs COMMAND sh -c
    "\"$0\" --install . --prefix installed && \"$0\" -S \"$1\" -B consumer -DCMAKE_PREFIX_PATH=\"$PWD/installed\" && \"$0\" --build consumer && consumer/consumer arguments"
    ${CMAKE_COMMAND} ${PROJECT_SOURCE_DIR}/kernels/tests)

  set(CMAKE_CUDA_ARCHITECTURES 80 90)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    add_custom_command(
      OUTPUT ${generated}/vectors.bin
      COMMAND ${python} ${PROJECT_SOURCE_DIR}/kernels/examples/vectors.py ${generated}/vectors.bin
      DEPENDS kernels/examples/vectors.py ${python_sources} ${generated}/kernels.h)
    add_executable(decode_example kernels/examples/decode.cu ${generated}/vectors.bin)
    target_link_libraries(decode_example attnreal)
    if(ATTNREAL_HEAD_DIMS MATCHES 128)
      add_test(NAME example COMMAND decode_example ${generated}/vectors.bin)
      set_tests_properties(example PROPERTIES SKIP_RETURN_CODE 77)
    endif()
  endif()
endif()
