// oneCCL's C++ API, as headers over ccl_rs.h. It needs C++11, or C++17 with SYCL. Link -lccl.
// docs/from-oneccl.md says what differs.
#pragma once

#include "ccl/collectives.hpp"
#include "ccl/creation.hpp"
#include "ccl/memory.hpp"

#ifdef CCL_ENABLE_SYCL
#include "ccl/sycl.hpp"
#endif

// Programs written for oneCCL's header rely on it to bring these.
#include <bitset>
#include <iostream>
#include <set>
#include <sstream>
#include <stdexcept>

namespace ccl {
// Names are defined in a namespace of our own, so that they cannot bind to a oneCCL in the same process.
namespace v1 = rs;
}

namespace oneapi {
namespace ccl = ::ccl;
}
