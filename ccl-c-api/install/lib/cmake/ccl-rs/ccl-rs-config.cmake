# find_package(ccl-rs) gives ccl-rs::ccl_rs and ccl-rs::ccl_rs_static, for ccl_rs.h and oneapi/ccl.hpp.

get_filename_component(_ccl_rs_root "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)

if(NOT TARGET ccl-rs::ccl_rs)
  add_library(ccl-rs::ccl_rs SHARED IMPORTED)
  set_target_properties(ccl-rs::ccl_rs PROPERTIES
    IMPORTED_LOCATION "${_ccl_rs_root}/lib/libccl_rs.so.0"
    IMPORTED_SONAME libccl_rs.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_ccl_rs_root}/include"
    INTERFACE_LINK_LIBRARIES pthread)

  add_library(ccl-rs::ccl_rs_static STATIC IMPORTED)
  set_target_properties(ccl-rs::ccl_rs_static PROPERTIES
    IMPORTED_LOCATION "${_ccl_rs_root}/lib/libccl_rs.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_ccl_rs_root}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt;util")
endif()

unset(_ccl_rs_root)
