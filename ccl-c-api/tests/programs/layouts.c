/* Prints what a compiled program relies on, besides symbols. The test lists the constants in constants.inc. */
#include <ccl_rs.h>
#include <oneapi/ccl.h>
#include <stdio.h>

#define TYPE(type) printf("type %s: size %zu, alignment %zu\n", #type, sizeof(type), __alignof__(type));
#define FIELD(type, field) printf("field %s.%s: offset %zu\n", #type, #field, offsetof(type, field));
#define CONSTANT(name) printf("constant %s: %lld\n", #name, (long long)(name));

int main(void) {
    TYPE(ccl_rs_status) TYPE(ccl_rs_dtype) TYPE(ccl_rs_op) TYPE(ccl_rs_unique_id)
    TYPE(ccl_rs_options) FIELD(ccl_rs_options, settings) FIELD(ccl_rs_options, defaults)
    TYPE(ccl_rs_store) FIELD(ccl_rs_store, context) FIELD(ccl_rs_store, set) FIELD(ccl_rs_store, get)
    TYPE(ccl_rs_queue) FIELD(ccl_rs_queue, backend) FIELD(ccl_rs_queue, handle) FIELD(ccl_rs_queue, context)
    FIELD(ccl_rs_queue, device) FIELD(ccl_rs_queue, input_offset) FIELD(ccl_rs_queue, output_offset)

    TYPE(onecclResult_t) TYPE(onecclDataType_t) TYPE(onecclRedOp_t) TYPE(onecclPluginType_t)
    TYPE(onecclDevComm_t) TYPE(onecclDevCommRequirements_t)
    TYPE(onecclUniqueId) FIELD(onecclUniqueId, nccl) FIELD(onecclUniqueId, any) FIELD(onecclUniqueId, data)
    TYPE(onecclConfig_t) FIELD(onecclConfig_t, magic) FIELD(onecclConfig_t, version) FIELD(onecclConfig_t, blocking)
    FIELD(onecclConfig_t, cgaClusterSize) FIELD(onecclConfig_t, minCTAs) FIELD(onecclConfig_t, maxCTAs)
    FIELD(onecclConfig_t, netName) FIELD(onecclConfig_t, splitShare) FIELD(onecclConfig_t, multiThreaded)
    FIELD(onecclConfig_t, plugin)

    CONSTANT(CCL_RS_OPAQUE(1))
#include "constants.inc"
    return 0;
}
