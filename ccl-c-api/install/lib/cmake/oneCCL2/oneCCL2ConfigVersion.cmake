include("${CMAKE_CURRENT_LIST_DIR}/../oneCCL/oneCCLConfigVersion.cmake")
