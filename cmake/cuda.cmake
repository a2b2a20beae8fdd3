# Decides whether the CUDA backend is built. Sets LOCKSTEP_HAS_CUDA, and for the tests
# LOCKSTEP_NCCL_INCLUDE_DIR.
#
# nvcc is CMAKE_CUDA_COMPILER if that is given. Otherwise it is looked for in $CUDACXX, in .cuda
# (where deploy/setup.sh installs it), on PATH, and in the toolkit's usual places.

set(LOCKSTEP_HAS_CUDA OFF)

string(TOUPPER "${LOCKSTEP_CUDA}" cuda_choice)
if(NOT cuda_choice MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "LOCKSTEP_CUDA is \"${LOCKSTEP_CUDA}\"; it takes ON, OFF or AUTO")
endif()
if(cuda_choice STREQUAL "OFF")
  message(STATUS "Building WITHOUT the CUDA backend: LOCKSTEP_CUDA is OFF")
  return()
endif()

if(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc $ENV{CUDACXX})
else()
  find_program(nvcc nvcc NO_CACHE
    HINTS ${PROJECT_SOURCE_DIR}/.cuda
    PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
endif()

set(cuda_obstacle "")
if(NOT nvcc)
  set(cuda_obstacle "nvcc was not found")
else()
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
  if(NOT nvcc_banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(cuda_obstacle "${nvcc} does not run as nvcc")
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.4)
    set(cuda_obstacle "${nvcc} is CUDA ${CMAKE_MATCH_1}")
  endif()
endif()
if(cuda_obstacle)
  string(APPEND cuda_obstacle ". Run deploy/setup.sh, or install the CUDA toolkit, 12.4 or later. "
    "Then put nvcc on PATH, or name it in the environment variable CUDACXX.")
  if(SKBUILD)
    string(APPEND cuda_obstacle " From a git URL, pip builds a copy of its own, which does not have "
      "a checkout's .cuda: set CUDACXX=CHECKOUT/.cuda/bin/nvcc.")
    set(cpu_alone "set LOCKSTEP_CUDA=OFF in the environment")
  else()
    set(cpu_alone "pass -DLOCKSTEP_CUDA=OFF")
  endif()
  if(cuda_choice STREQUAL "ON")
    message(FATAL_ERROR "LOCKSTEP_CUDA is ON, but ${cuda_obstacle}")
  endif()
  execute_process(COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/../deploy/has-nvidia-gpu.sh
    RESULT_VARIABLE status)
  if(NOT status EQUAL 1)
    message(FATAL_ERROR "This machine has an NVIDIA GPU, but ${cuda_obstacle} To build for the CPU "
      "alone, ${cpu_alone}.")
  endif()
  message(NOTICE "Building WITHOUT the CUDA backend: ${cuda_obstacle}")
  return()
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
# sm_80 code also runs on sm_86 and sm_89, and its PTX is compiled by the driver for newer GPUs.
set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "The GPUs to compile for")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # lockstep_cuda names it.
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
# Not CUDAToolkit_BIN_DIR, which in a conda prefix is under targets/, and away from NCCL.
get_filename_component(cuda_root ${CMAKE_CUDA_COMPILER}/../.. ABSOLUTE)

# A toolkit with a part missing is an error under AUTO too. Whoever has nvcc expects a GPU build, and
# pip shows nothing of a build that succeeds.
function(lockstep_require_header variable header)
  find_path(folder ${header} NO_CACHE HINTS ${CUDAToolkit_INCLUDE_DIRS} ${cuda_root}/include)
  if(NOT folder)
    message(FATAL_ERROR "The toolkit of ${CMAKE_CUDA_COMPILER} has no ${header}. Run "
      "deploy/setup.sh, which installs a whole toolkit into .cuda, and configure again with --fresh. "
      "Or set LOCKSTEP_CUDA to OFF to build for the CPU alone.")
  endif()
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
lockstep_require_header(cublaslt_include_dir cublasLt.h)
if(LOCKSTEP_TESTS)  # Lockstep has its own declarations, which a test checks.
  lockstep_require_header(LOCKSTEP_NCCL_INCLUDE_DIR nccl.h)
endif()

# cuBLASLt and NCCL are loaded with dlopen, which looks in a program's RPATH. That names a folder of
# links, since a conda prefix's own may hold libraries that would hide the system's. CMake removes a
# build RPATH from what it installs.
set(cuda_links ${PROJECT_BINARY_DIR}/nvidia)
file(REMOVE_RECURSE ${cuda_links})
file(MAKE_DIRECTORY ${cuda_links})
list(APPEND CMAKE_BUILD_RPATH ${cuda_links})

# conda-forge's NCCL needs the C++ runtime beside it, which is newer than Debian 12's.
function(lockstep_link_newer_runtime folder)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so.6
    OUTPUT_VARIABLE ours OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(theirs ${folder}/libstdc++.so.6)
  foreach(version ours theirs)
    file(REAL_PATH ${${version}} file)
    string(REGEX MATCH "[0-9][0-9.]*$" ${version} ${file})
  endforeach()
  foreach(name libstdc++.so.6 libgcc_s.so.1)
    if(theirs VERSION_GREATER ours AND EXISTS ${folder}/${name})
      file(CREATE_LINK ${folder}/${name} ${cuda_links}/${name} SYMBOLIC)
    endif()
  endforeach()
endfunction()

function(lockstep_link_library name)
  find_library(library ${name} NO_CACHE HINTS ${cuda_root}/lib64 ${cuda_root}/lib)
  if(library)
    file(CREATE_LINK ${library} ${cuda_links}/${name} SYMBOLIC)
    cmake_path(GET library PARENT_PATH folder)
    lockstep_link_newer_runtime(${folder})
  else()
    message(WARNING "${name} was not found, so the daemon will need it on its library path. "
      "deploy/setup.sh installs it.")
  endif()
endfunction()
lockstep_link_library(libcublasLt.so.${CUDAToolkit_VERSION_MAJOR})
lockstep_link_library(libnccl.so.2)

if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

# The first four are the arithmetic contract: no contraction, and IEEE operations throughout.
# With LOCKSTEP_WERROR the build fails if a kernel spills registers, or uses local memory.
set(cuda_options --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage -Xfatbin=-compress-all)
if(LOCKSTEP_WERROR)
  list(APPEND cuda_options --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

set(LOCKSTEP_HAS_CUDA ON)
message(STATUS "Building the CUDA backend: nvcc ${CMAKE_CUDA_COMPILER_VERSION}, "
  "architectures ${CMAKE_CUDA_ARCHITECTURES}")
