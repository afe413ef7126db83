# find_package(oneCCL2) gives the target oneCCL2, for oneapi/ccl.h and oneapi/ccl.hpp.

get_filename_component(_oneccl2_root "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)

if(NOT TARGET oneCCL2)
  add_library(oneCCL2 SHARED IMPORTED)
  set_target_properties(oneCCL2 PROPERTIES
    IMPORTED_LOCATION "${_oneccl2_root}/lib/libccl.so.2"
    IMPORTED_SONAME libccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${_oneccl2_root}/include"
    INTERFACE_LINK_LIBRARIES pthread)
endif()

unset(_oneccl2_root)
