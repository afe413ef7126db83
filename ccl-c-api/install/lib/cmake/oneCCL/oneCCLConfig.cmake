# find_package(oneCCL) gives the target oneCCL, for oneapi/ccl.h and oneapi/ccl.hpp.

get_filename_component(_oneccl_root "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)

if(NOT TARGET oneCCL)
  add_library(oneCCL SHARED IMPORTED)
  set_target_properties(oneCCL PROPERTIES
    IMPORTED_LOCATION "${_oneccl_root}/lib/libccl.so.2"
    IMPORTED_SONAME libccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${_oneccl_root}/include"
    INTERFACE_LINK_LIBRARIES pthread)
endif()

unset(_oneccl_root)
