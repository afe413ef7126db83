// oneCCL's C++ API, in the job of any launcher.
//
//   c++ oneccl.cpp $(pkg-config --cflags --libs ccl-rs) -o oneccl && mpirun -n 2 ./oneccl
#include <oneapi/ccl.hpp>

#include <cstdio>
#include <vector>

int main() try {
    ccl::init();
    auto comm = ccl::preview::create_communicator();

    std::vector<float> values(10000, static_cast<float>(comm.rank() + 3));
    auto done = ccl::allreduce(values.data(), values.data(), values.size(), ccl::reduction::avg, comm);
    done.wait();
    std::printf("rank %d of %d: %g\n", comm.rank(), comm.size(), values.back());
} catch (const ccl::exception &failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
}
