// Stands in for the driver's functions on graphs. A node holds the twin, and the program only ever
// sees its own kernel.

#define _GNU_SOURCE
#include <string.h>

#include "boundary.h"

// cuda.h gives these names to their latest versions, and the driver exports every version.
#undef cuGraphAddKernelNode
#undef cuGraphAddNode
#undef cuGraphExecKernelNodeSetParams
#undef cuGraphExecUpdate
#undef cuGraphInstantiate
#undef cuGraphKernelNodeGetParams
#undef cuGraphKernelNodeSetParams

typedef CUDA_KERNEL_NODE_PARAMS_v1 Node;

static void put_twin(CUfunction *function, CUkernel kernel, CUcontext context) {
    CUcontext current;
    const CUfunction given = *function ?: (CUfunction)kernel;
    if (!*function && context && (CU(cuCtxGetCurrent, &current) || current != context)) return;
    const CUfunction chosen = choose(given, NULL, GRAPH, 0);
    if (chosen != given) *function = chosen;
}

static const Node *probed(const Node *node, Node *copy) {
    return node ? *copy = *node, put_twin(&copy->func, NULL, NULL), copy : NULL;
}

static const Node_v2 *probed_v2(const Node_v2 *node, Node_v2 *copy) {
    return node ? *copy = *node, put_twin(&copy->func, copy->kern, copy->ctx), copy : NULL;
}

// The driver writes into the parameters of some other kinds of node, but not into a kernel's.
static CUgraphNodeParams *probed_any(CUgraphNodeParams *node, CUgraphNodeParams *copy) {
    if (!node || node->type != CU_GRAPH_NODE_TYPE_KERNEL) return node;
    return *copy = *node, put_twin(&copy->kernel.func, copy->kernel.kern, copy->kernel.ctx), copy;
}

static void put_original(CUfunction *function, CUkernel *kernel) {
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(*function);
    if (found && found->twin)
        *function = found->twin->original, *kernel = found->kernel->in_library;
    pthread_mutex_unlock(&tables);
}

#define NEW_NODE CUgraphNode *out, CUgraph graph, const CUgraphNode *before
#define KERNEL_NODES(version)                                                                    \
    CUresult cuGraphAddKernelNode##version(NEW_NODE, size_t count, const Node##version *node) {  \
        return REAL(cuGraphAddKernelNode##version, out, graph, before, count,                    \
                    probed##version(node, &(Node##version){0}));                                 \
    }                                                                                            \
    CUresult cuGraphKernelNodeSetParams##version(CUgraphNode at, const Node##version *node) {    \
        return REAL(cuGraphKernelNodeSetParams##version, at,                                     \
                    probed##version(node, &(Node##version){0}));                                 \
    }                                                                                            \
    CUresult cuGraphExecKernelNodeSetParams##version(CUgraphExec graph, CUgraphNode at,          \
                                                     const Node##version *node) {                \
        Node_v2 whole = {0};                                                                     \
        node = probed##version(node, &(Node##version){0});                                       \
        const CUresult status = REAL(cuGraphExecKernelNodeSetParams##version, graph, at, node);  \
        if (!status) note_node(graph, at, memcpy(&whole, node, sizeof *node));                   \
        return status;                                                                           \
    }
KERNEL_NODES()
KERNEL_NODES(_v2)

AFTER(cuGraphKernelNodeGetParams, (CUgraphNode at, Node *node), (at, node),
      put_original(&node->func, &(CUkernel){0}))
AFTER(cuGraphKernelNodeGetParams_v2, (CUgraphNode at, Node_v2 *node), (at, node),
      put_original(&node->func, &node->kern))
AFTER(cuGraphNodeGetParams, (CUgraphNode at, CUgraphNodeParams *node), (at, node),
      if (node->type == CU_GRAPH_NODE_TYPE_KERNEL)
          put_original(&node->kernel.func, &node->kernel.kern))

#define PROBED_NODE probed_any(node, &(CUgraphNodeParams){0})
CUresult cuGraphAddNode(NEW_NODE, size_t count, CUgraphNodeParams *node) {
    return REAL(cuGraphAddNode, out, graph, before, count, PROBED_NODE);
}
CUresult cuGraphAddNode_v2(NEW_NODE, const CUgraphEdgeData *edges, size_t count,
                           CUgraphNodeParams *node) {
    return REAL(cuGraphAddNode_v2, out, graph, before, edges, count, PROBED_NODE);
}
CUresult cuGraphNodeSetParams(CUgraphNode at, CUgraphNodeParams *node) {
    return REAL(cuGraphNodeSetParams, at, PROBED_NODE);
}
CUresult cuGraphExecNodeSetParams(CUgraphExec graph, CUgraphNode at, CUgraphNodeParams *node) {
    Node_v2 kernel;
    node = PROBED_NODE;
    const CUresult status = REAL(cuGraphExecNodeSetParams, graph, at, node);
    if (!status && node->type == CU_GRAPH_NODE_TYPE_KERNEL)
        note_node(graph, at, memcpy(&kernel, &node->kernel, sizeof kernel));
    return status;
}

// Executable graphs

static void instantiated(CUgraphExec made, CUgraph graph, unsigned long long flags) {
    if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) forget_graph(made);
    else follow_graph(made, graph, 1);
}

#define INSTANTIATE(name, flags, parameters, ...)                                              \
    AFTER(name, (CUgraphExec *out, CUgraph graph, SPREAD parameters), (out, graph, __VA_ARGS__), \
          instantiated(*out, graph, flags))
INSTANTIATE(cuGraphInstantiate, 0, (CUgraphNode *at, char *log, size_t bytes), at, log, bytes)
INSTANTIATE(cuGraphInstantiate_v2, 0, (CUgraphNode *at, char *log, size_t bytes), at, log, bytes)
INSTANTIATE(cuGraphInstantiateWithFlags, flags, (unsigned long long flags), flags)
INSTANTIATE(cuGraphInstantiateWithParams, how->flags, (CUDA_GRAPH_INSTANTIATE_PARAMS *how), how)
INSTANTIATE(cuGraphInstantiateWithParams_ptsz, how->flags, (CUDA_GRAPH_INSTANTIATE_PARAMS *how),
            how)

// The driver does not say which new node stands for which old one, or how far a failed update got.
static CUresult updated(CUresult status, CUgraphExec made, CUgraph graph) {
    if (status) forget_graph(made);
    else follow_graph(made, graph, 0);
    return status;
}

CUresult cuGraphExecUpdate(CUgraphExec made, CUgraph graph, CUgraphNode *at,
                           CUgraphExecUpdateResult *how) {
    return updated(REAL(cuGraphExecUpdate, made, graph, at, how), made, graph);
}

CUresult cuGraphExecUpdate_v2(CUgraphExec made, CUgraph graph, CUgraphExecUpdateResultInfo *how) {
    return updated(REAL(cuGraphExecUpdate_v2, made, graph, how), made, graph);
}

AFTER(cuGraphNodeSetEnabled, (CUgraphExec made, CUgraphNode at, unsigned is_enabled),
      (made, at, is_enabled), enable_node(made, at, is_enabled))
AFTER(cuGraphDestroyNode, (CUgraphNode at), (at), forget_node(at))

CUresult cuGraphDestroy(CUgraph graph) {
    return keeps_graph(graph) ? CUDA_SUCCESS : REAL(cuGraphDestroy, graph);
}

CUresult cuGraphExecDestroy(CUgraphExec made) {
    forget_graph(made);
    return REAL(cuGraphExecDestroy, made);
}
