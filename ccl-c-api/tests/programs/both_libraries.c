/* A handle of one library is valid in the other only if they share an engine. */
#include <ccl_rs.h>
#include <oneapi/ccl.h>

int main(void) {
    ccl_rs_comm *comm;
    int size = 0;
    return ccl_rs_init_local(1, NULL, &comm) || onecclCommCount((onecclComm_t)comm, &size) || size != 1;
}
