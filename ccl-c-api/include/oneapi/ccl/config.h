/* The version of oneCCL that these headers stand in for. */
#pragma once

#define ONECCL_SPEC_VERSION "1.0"
#define CCL_MAJOR_VERSION 2022
#define CCL_MINOR_VERSION 2
#define CCL_UPDATE_VERSION 0
#define CCL_PRODUCT_STATUS "ccl-rs"
#define CCL_PRODUCT_BUILD_DATE "unknown"
#define CCL_PRODUCT_FULL "ccl-rs, for oneCCL 2022.2.0"
#define CCL_API __attribute__((visibility("default")))
#define CCL_DEPRECATED __attribute__((deprecated))

/* A program that gives SYCL's headers to a plain C++ compiler defines these itself, as PyTorch does. */
#if defined(SYCL_LANGUAGE_VERSION) && !defined(CCL_ENABLE_SYCL)
#define CCL_ENABLE_SYCL
#endif
#if defined(SYCL_LANGUAGE_VERSION) && !defined(CCL_ENABLE_ZE)
#define CCL_ENABLE_ZE
#endif
